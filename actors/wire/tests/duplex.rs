//! Two half channels as a byte stream, and as a link.
#![cfg(test)]

use futures_util::StreamExt;
use purser_wire::{Client, Duplex, Event, Events, Inflow, Link, Scope, Server};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};

async fn end(scope: &Scope, events: &mut Events) -> Duplex {
    let inflow = Inflow::new(scope.open("half".into()));
    let Some(Event::Opened(half)) = events.next().await else { panic!("no half") };
    Duplex { inflow, outflow: half.responder }
}

/// Both ends of a connection, and the scopes that must outlive them.
async fn connection() -> (Duplex, Duplex, [Scope; 2]) {
    let (near, far) = Link::pair();
    let (scope, mut events) = Client::start(near).open("scope".into());
    let mut request = Server::start(far).next().await.unwrap();
    let (near, far) =
        tokio::join!(end(&scope, &mut events), end(&request.scope, &mut request.events));
    (near, far, [scope, request.scope])
}

fn socket(duplex: Duplex) -> (DuplexStream, actix_rt::task::JoinHandle<()>) {
    let (ours, pumped) = tokio::io::duplex(4096);
    let (reader, writer) = tokio::io::split(pumped);
    (ours, actix_rt::spawn(duplex.pump(reader, writer)))
}

#[actix_rt::test]
async fn many_windows_of_bytes_cross_and_an_answer_can_follow_a_half_close() {
    let (near, far, _scopes) = connection().await;
    let ((mut near, near_pump), (mut far, far_pump)) = (socket(near), socket(far));
    let sent = (0..=250).collect::<Vec<u8>>().repeat(8000);
    let (mut received, mut answer) = (Vec::new(), Vec::new());
    let ask = async {
        near.write_all(&sent).await?;
        near.shutdown().await?;
        near.read_to_end(&mut answer).await
    };
    let reply = async {
        far.read_to_end(&mut received).await?;
        far.write_all(b"thanks").await?;
        far.shutdown().await
    };
    tokio::try_join!(ask, reply).unwrap();
    assert!(received == sent);
    assert_eq!(answer, b"thanks");
    tokio::try_join!(near_pump, far_pump).unwrap();
}

#[actix_rt::test]
async fn a_reader_that_stalls_stops_the_writer_within_a_window_and_the_scopes_end_frees_it() {
    let (near, _stalled, scopes) = connection().await;
    let (mut near, pump) = socket(near);
    let mut written = 0;
    // Everything runs on this thread, so a write that is still pending after many yields is stuck.
    let idle = async || {
        for _ in 0..1000 {
            tokio::task::yield_now().await;
        }
    };
    while written < 1 << 20 {
        tokio::select! {
            count = near.write(&[0; 4096]) => written += count.unwrap(),
            () = idle() => break,
        }
    }
    assert!((256 << 10..300 << 10).contains(&written), "{written}");
    scopes[1].finish();
    pump.await.unwrap();
}

#[actix_rt::test]
async fn a_link_on_two_halves_carries_scopes_and_ends_when_one_side_closes() {
    let (near, far, _scopes) = connection().await;
    let (client, mut server) = (Client::start(near.into()), Server::start(far.into()));
    let (_scope, mut events) = client.open("question".into());
    let request = server.next().await.unwrap();
    assert_eq!(request.payload, "question");
    for _ in 0..3 {
        request.scope.respond(vec![7; 1 << 20].into());
        assert_eq!(events.next_response().await.unwrap().len(), 1 << 20);
    }
    client.close();
    assert!(server.next().await.is_none());
}
