//! Tests on a paused clock, with a network between the two ends that a test can slow down or cut.

use futures_util::future::join;
use secrecy::ExposeSecret;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};
use tokio::time::{Instant, sleep, timeout};
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_util::sync::CancellationToken;

use super::*;
use crate::{Frame, FrameType};

const PIPE: usize = 4096;
const AGES: Duration = Duration::from_secs(600);

async fn accept(stream: DuplexStream) -> Result<(Link, ()), AuthorizationError> {
    Link::accept_remote(stream, |token| (token.expose_secret() == "token").then_some(())).await
}

/// Each piece of up to `PIPE` bytes takes `delay`. Once cut, the network carries nothing and closes
/// nothing.
async fn linked(delay: Duration) -> (Link, Link, CancellationToken) {
    let ((dialer, near), (far, acceptor)) = (duplex(PIPE), duplex(PIPE));
    let (near, far) = (tokio::io::split(near), tokio::io::split(far));
    let cut = CancellationToken::new();
    for (mut from, mut to) in [(near.0, far.1), (far.0, near.1)] {
        let cut = cut.clone();
        tokio::spawn(async move {
            let mut piece = [0; PIPE];
            while let Ok(count @ 1..) = from.read(&mut piece).await {
                sleep(delay).await;
                if !cut.is_cancelled() {
                    to.write_all(&piece[..count]).await.ok();
                }
            }
            std::future::pending::<()>().await;
        });
    }
    let token = "token".into();
    let (dialed, accepted) =
        join(Link::dial_remote("ws://p", dialer, &token), accept(acceptor)).await;
    (dialed.unwrap(), accepted.unwrap().0, cut)
}

fn frame(size: usize) -> Frame {
    Frame::new(FrameType::Response, 1, 0, vec![7; size])
}

#[tokio::test(start_paused = true)]
async fn an_idle_link_lasts_and_a_cut_one_ends_on_both_sides_within_the_silence() {
    let (mut dialed, mut accepted, cut) = linked(Duration::ZERO).await;
    let idle = join(timeout(AGES, dialed.receive()), timeout(AGES, accepted.receive())).await;
    assert!(idle.0.is_err() && idle.1.is_err());

    cut.cancel();
    let cut_at = Instant::now();
    assert_eq!(join(dialed.receive(), accepted.receive()).await, (None, None));
    assert!(cut_at.elapsed() <= LOST_LINK_SILENCE);
}

#[tokio::test(start_paused = true)]
async fn a_message_that_takes_far_longer_than_the_silence_arrives() {
    let (mut dialed, mut accepted, _) = linked(Duration::from_secs(1)).await;
    let (sent, received) = join(dialed.send(frame(100 * PIPE)), accepted.receive()).await;
    assert!(sent.is_ok() && received == Some(frame(100 * PIPE)));
}

#[tokio::test(start_paused = true)]
async fn a_side_that_stops_reading_neither_loses_the_link_nor_is_given_up() {
    let (mut dialed, Link { mut incoming, mut outgoing }, _) = linked(Duration::ZERO).await;
    tokio::spawn(async move {
        futures_util::SinkExt::send(&mut outgoing, frame(100 * PIPE)).await.unwrap();
        sleep(AGES).await;
    });
    assert!(timeout(AGES, incoming.next()).await.is_err());
    assert_eq!(dialed.receive().await, Some(frame(100 * PIPE)));
}

#[tokio::test(start_paused = true)]
async fn what_follows_the_credential_at_once_is_kept_whatever_its_size() {
    let (dialer, acceptor) = duplex(1 << 20);
    let dial = async {
        let mut link = Link::dial_remote("ws://p", dialer, &"token".into()).await.unwrap();
        link.send(frame(20 * MAX_CREDENTIAL)).await.unwrap();
        link
    };
    let (_dialed, accepted) = join(dial, accept(acceptor)).await;
    assert_eq!(accepted.unwrap().0.receive().await, Some(frame(20 * MAX_CREDENTIAL)));
}

#[tokio::test(start_paused = true)]
async fn a_wrong_or_oversized_credential_is_turned_away() {
    for (token, refusal) in [
        ("other".to_owned(), AuthorizationError::Unknown),
        ("x".repeat(2 * MAX_CREDENTIAL), AuthorizationError::Closed),
    ] {
        let ((dialer, acceptor), token) = (duplex(1 << 20), token.into());
        let (_dialed, accepted) =
            join(Link::dial_remote("ws://p", dialer, &token), accept(acceptor)).await;
        assert_eq!(accepted.err(), Some(refusal));
    }
}

#[tokio::test(start_paused = true)]
async fn a_browser_is_refused_at_the_handshake() {
    let (dialer, acceptor) = duplex(PIPE);
    let mut request = "ws://p".into_client_request().unwrap();
    request.headers_mut().insert(header::ORIGIN, "https://page.example".parse().unwrap());
    let (dialed, accepted) =
        join(tokio_tungstenite::client_async(request, dialer), accept(acceptor)).await;
    assert!(dialed.unwrap_err().to_string().contains("403"));
    assert!(matches!(accepted, Err(AuthorizationError::Handshake(_))));
}
