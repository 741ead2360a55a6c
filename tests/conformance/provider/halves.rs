//! Database and daemon connections, each of which is two half channels.

use purser_wire::FrameType::*;

use crate::harness::*;

/// A kind of connection's tags: the first half on the begin and on the run, then the second half
/// on the run and on the begin.
#[derive(Clone, Copy)]
struct Tags(u8, u8, u8, u8);

const AGENT_POSTGRES: Tags = Tags(0, 5, 5, 0);
const POSTGRES: Tags = Tags(0, 4, 5, 0);
const DAEMON: Tags = Tags(1, 5, 7, 2);
const ALL: [(Kind, Tags); 3] = [(AGENT, AGENT_POSTGRES), (TOOL, POSTGRES), (TOOL, DAEMON)];

const PROXYS_ID: [u8; 4] = [9, 9, 9, 9];

/// Returns the first half's number on the begin and on the run, and the provider's id.
async fn offer(run: &mut Run, tags: Tags) -> (u32, u32, Vec<u8>) {
    let on_begin = run.proxy.open(tags.0, PROXYS_ID).await;
    let offer = run.client.next(ChannelRequest).await;
    assert_eq!((offer.payload[0], offer.payload.len()), (tags.1, 5));
    (on_begin, offer.channel, offer.payload[1..].to_vec())
}

#[actix_rt::test]
async fn each_connection_is_relayed_to_the_client_as_a_channel_of_its_own() {
    for (kind, tags) in ALL {
        let mut run = Run::running(kind).await;
        let (_, first, first_id) = offer(&mut run, tags).await;
        let (_, second, second_id) = offer(&mut run, tags).await;
        assert_ne!(first, second);
        assert_ne!(first_id, second_id);
        assert_ne!(first_id, PROXYS_ID);
    }
}

#[actix_rt::test]
async fn the_client_opens_its_half_of_each_connection_and_bytes_pass_in_both_directions() {
    for (kind, tags) in ALL {
        let mut run = Run::running(kind).await;
        let (down_on_begin, down_on_run, id) = offer(&mut run, tags).await;
        run.expect_nothing().await;
        let up_on_run = run.client.open(tags.2, id).await;
        let up_on_begin = run.proxy.expect(ChannelRequest, tags.3, PROXYS_ID).await;

        run.proxy.answer(up_on_begin, b'Q', "uery").await;
        assert_eq!(run.client.expect(ChannelResponse, b'Q', "uery").await, up_on_run);
        run.client.expect_finish(up_on_run).await;
        run.client.answer(down_on_run, b'R', "ows").await;
        assert_eq!(run.proxy.expect(ChannelResponse, b'R', "ows").await, down_on_begin);
        run.proxy.expect_finish(down_on_begin).await;
    }
}

#[actix_rt::test]
async fn neither_party_opens_a_channel_before_begun_and_from_then_on_no_registration_holds_one() {
    let mut run = Run::beginning(TOOL).await;
    let early = run.proxy.open(POSTGRES.0, PROXYS_ID).await;
    run.proxy.expect_finish(early).await;
    run.expect_nothing().await;

    let (mut run, ..) = Run::registering(TOOL, SECRETS).await;
    let (.., id) = offer(&mut run, POSTGRES).await;
    run.client.open(POSTGRES.2, id).await;
    run.proxy.expect(ChannelRequest, POSTGRES.3, PROXYS_ID).await;
}

#[actix_rt::test]
async fn a_half_whose_id_is_declined_taken_or_of_the_other_kind_gets_a_bare_finish() {
    let mut run = Run::running(TOOL).await;
    let (on_begin, on_run, declined) = offer(&mut run, POSTGRES).await;
    run.client.finish(on_run).await;
    run.proxy.expect_finish(on_begin).await;
    let (.., taken) = offer(&mut run, POSTGRES).await;
    run.client.open(POSTGRES.2, &taken).await;
    run.proxy.next(ChannelRequest).await;
    let (.., waiting) = offer(&mut run, POSTGRES).await;

    for (tag, id) in [(POSTGRES.2, declined), (POSTGRES.2, taken), (DAEMON.2, waiting)] {
        let half = run.client.open(tag, id).await;
        run.client.expect_finish(half).await;
    }
    run.expect_nothing().await;
}

#[actix_rt::test]
async fn credit_reaches_the_far_end_of_a_half() {
    let mut run = Run::running(TOOL).await;
    let (on_begin, on_run, _) = offer(&mut run, POSTGRES).await;
    run.proxy.open(CREDIT, [on_begin, 9].map(u32::to_be_bytes).concat()).await;
    run.client.expect(ChannelRequest, CREDIT, [on_run, 9].map(u32::to_be_bytes).concat()).await;
}

#[actix_rt::test]
async fn a_connection_past_the_limit_is_declined_until_another_closes() {
    let mut run = Run::running(TOOL).await;
    let (on_begin, on_run, _) = offer(&mut run, DAEMON).await;
    for _ in 1..32 {
        offer(&mut run, DAEMON).await;
    }
    let excess = run.proxy.open(DAEMON.0, PROXYS_ID).await;
    run.proxy.expect_finish(excess).await;
    offer(&mut run, POSTGRES).await;

    run.client.finish(on_run).await;
    run.proxy.expect_finish(on_begin).await;
    offer(&mut run, DAEMON).await;
}
