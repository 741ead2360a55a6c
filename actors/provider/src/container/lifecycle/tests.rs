use proptest::prelude::*;

use super::*;

const INPUTS: u8 = 18;

fn input(choice: u8) -> Input {
    let proxy = Input::Proxy;
    match choice {
        0 => proxy(BeginResponse::Begun("{}".into())),
        1 => proxy(BeginResponse::Begun(r#"{"secrets":{"A":"fixed"}}"#.into())),
        2 => Input::Answer(Question::Registration, "\0{}".into()),
        3 => Input::AnswerFinished(Question::Registration),
        4 => Input::Answer(Question::Feed, "\0".into()),
        5 => Input::AnswerFinished(Question::Feed),
        6 => proxy(BeginResponse::Active),
        7 => proxy(BeginResponse::Chunk("{}".into())),
        8 => proxy(BeginResponse::Inactive("{}".into())),
        9 => proxy(BeginResponse::Begun("broken".into())),
        10 => proxy(BeginResponse::Error("{}".into())),
        11 => Input::Answer(Question::Registration, "\x01{}".into()),
        12 => Input::Answer(Question::Feed, Bytes::new()),
        13 => Input::GraceOver,
        14 => Input::Stop,
        15 => Input::ProxyDone,
        16 => Input::Overfull,
        _ => Input::Exited(Exit::Status(1)),
    }
}

/// The first steps of a successful start, followed by random inputs.
fn histories() -> impl Strategy<Value = Vec<u8>> {
    let anything = prop::collection::vec(prop_oneof![6..9u8, 0..INPUTS], 0..24);
    (0..=5u8, anything).prop_map(|(steps, rest)| (1..=steps).chain(rest).collect())
}

#[test]
fn an_overfull_container_is_killed_at_once_unless_it_may_have_a_rotation_to_hand_back() {
    for (mode, expected) in [("fixed", Action::Kill), ("rotating", Action::AwaitStop)] {
        let mut run = Lifecycle::new(Kind::Agent, "id".into());
        run.handle(Input::Started);
        let begun = format!(r#"{{"secrets":{{"A":"{mode}"}}}}"#);
        run.handle(Input::Proxy(BeginResponse::Begun(begun.into())));
        (2..=6).for_each(|choice| drop(run.handle(input(choice))));
        assert!(run.handle(Input::Overfull) == [expected], "{mode}");
    }
}

proptest! {
    #[test]
    fn whatever_the_peers_do_the_main_stream_is_one_that_the_protocol_allows(history in histories()) {
        let mut run = Lifecycle::new(Kind::Agent, "id".into());
        run.handle(Input::Started);
        let mut last = None;
        let actions = history.into_iter().flat_map(|choice| run.handle(input(choice)));
        for action in actions.take_while(|action| !matches!(action, Action::Finish(_))) {
            let Action::Respond(next) = action else { continue };
            use RunResponse::*;
            let allowed = matches!(
                (&last, &next),
                (None, Running(_))
                    | (Some(Running(_) | Inactive(_)), Active)
                    | (Some(Active | Chunk(_)), Chunk(_) | Inactive(_))
                    | (None | Some(Running(_) | Active | Chunk(_) | Inactive(_)), Error(_))
            );
            prop_assert!(allowed);
            last = Some(next);
        }
    }

    #[test]
    fn the_scope_finishes_exactly_when_the_processes_are_gone_and_the_proxy_is_read_out(history in histories()) {
        let mut run = Lifecycle::new(Kind::Agent, "id".into());
        run.handle(Input::Started);
        let (mut gone, mut read_out) = (false, false);
        for input in history.into_iter().map(input) {
            gone |= matches!(input, Input::Exited(_));
            read_out |= matches!(input, Input::ProxyDone);
            let finished = matches!(run.handle(input).last(), Some(Action::Finish(_)));
            prop_assert_eq!(finished, gone && read_out);
        }
    }
}
