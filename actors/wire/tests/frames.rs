//! The rules of scopes, channels and authorization, seen from a peer that sends raw frames.
#![cfg(test)]

use bytes::Bytes;
use futures_util::{FutureExt, StreamExt};
use purser_wire::FrameType::{self, *};
use purser_wire::{
    AuthorizationError, Client, Event, Events, Frame, Incoming, Link, MAX_CHANNELS, Server,
    Unanswered,
};
use secrecy::{ExposeSecret, SecretString};
use tokio::net::UnixStream;

fn frame(frame_type: FrameType, scope: u32, channel: u32, payload: &[u8]) -> Frame {
    Frame::new(frame_type, scope, channel, payload.to_vec())
}

async fn send(peer: &mut Link, frames: impl IntoIterator<Item = Frame>) {
    for frame in frames {
        peer.send(frame).await.unwrap();
    }
}

async fn expect(peer: &mut Link, frames: impl IntoIterator<Item = Frame>) {
    for frame in frames {
        assert_eq!(peer.receive().await, Some(frame));
    }
}

/// A server with scope 7 open, and the raw client.
async fn open_scope() -> (Link, Server, purser_wire::Request) {
    let (mut peer, link) = Link::pair();
    let mut server = Server::start(link);
    send(&mut peer, [frame(Request, 7, 0, b"first")]).await;
    let request = server.next().await.unwrap();
    (peer, server, request)
}

async fn opened(events: &mut Events) -> Incoming {
    match events.next().await {
        Some(Event::Opened(incoming)) => incoming,
        _ => panic!("expected a channel to open"),
    }
}

async fn websocket_pair() -> (Link, Link) {
    let (near, far) = UnixStream::pair().unwrap();
    tokio::try_join!(Link::dial_websocket("ws://localhost/", near), Link::accept_websocket(far))
        .unwrap()
}

#[actix_rt::test]
async fn a_large_answer_crosses_each_kind_of_link_whole() {
    let (near, far) = UnixStream::pair().unwrap();
    for (near, far) in [
        Link::pair(),
        (Link::socket(near).unwrap(), Link::socket(far).unwrap()),
        websocket_pair().await,
    ] {
        let large = Bytes::from((0..=250).collect::<Vec<u8>>().repeat(80_000));
        let (scope, _events) = Client::start(near).open("scope".into());
        let replies = scope.open(large.clone());
        let mut request = Server::start(far).next().await.unwrap();
        let Incoming { request: echo, responder } = opened(&mut request.events).await;
        responder.answer(echo);
        assert!(replies.one().await == Ok(large));
    }
}

#[actix_rt::test]
async fn a_dropped_request_is_a_bare_finish_and_its_number_is_free_again() {
    let (mut peer, mut server, request) = open_scope().await;
    drop(request);
    expect(&mut peer, [frame(ResponseFinish, 7, 0, b"")]).await;
    send(&mut peer, [frame(Request, 7, 0, b"second")]).await;
    assert_eq!(server.next().await.unwrap().payload, "second");
}

#[actix_rt::test]
async fn a_request_on_an_open_number_is_dropped_unanswered() {
    let (mut peer, mut server, first) = open_scope().await;
    send(&mut peer, [frame(Request, 7, 0, b"again"), frame(Request, 8, 0, b"other")]).await;
    let other = server.next().await.unwrap();
    assert_eq!(other.payload, "other");
    first.scope.respond("still here".into());
    expect(&mut peer, [frame(Response, 7, 0, b"still here")]).await;
}

#[actix_rt::test]
async fn a_channel_request_on_a_number_that_its_sender_has_open_is_dropped() {
    let (mut peer, _server, mut request) = open_scope().await;
    let requests = [(1, b"a"), (1, b"b"), (2, b"c")];
    send(&mut peer, requests.map(|(channel, payload)| frame(ChannelRequest, 7, channel, payload)))
        .await;
    let (first, second) = (opened(&mut request.events).await, opened(&mut request.events).await);
    assert_eq!([first.request, second.request], ["a", "c"]);
}

#[actix_rt::test]
async fn each_opener_has_channel_numbers_of_its_own() {
    let (mut peer, _server, mut request) = open_scope().await;
    let replies = request.scope.open("from server".into());
    expect(&mut peer, [frame(ChannelRequest, 7, 1, b"from server")]).await;
    send(
        &mut peer,
        [frame(ChannelRequest, 7, 1, b"from client"), frame(ChannelResponse, 7, 1, b"to server")],
    )
    .await;
    send(&mut peer, [frame(ChannelResponseFinish, 7, 1, b"")]).await;
    assert_eq!(replies.one().await.unwrap(), "to server");
    opened(&mut request.events).await.responder.answer("to client".into());
    expect(
        &mut peer,
        [frame(ChannelResponse, 7, 1, b"to client"), frame(ChannelResponseFinish, 7, 1, b"")],
    )
    .await;
}

#[actix_rt::test]
async fn frames_of_the_wrong_direction_or_for_nothing_open_leave_the_connection_up() {
    let (mut peer, _server, mut request) = open_scope().await;
    let stray = [Response, ResponseFinish, ChannelResponse, ChannelResponseFinish];
    send(&mut peer, stray.map(|frame_type| frame(frame_type, 7, 3, b"stray"))).await;
    send(
        &mut peer,
        [frame(ChannelRequest, 9, 1, b"no such scope"), frame(ChannelRequest, 7, 1, b"real")],
    )
    .await;
    assert_eq!(opened(&mut request.events).await.request, "real");
}

#[actix_rt::test]
async fn no_frame_for_a_scope_follows_its_finish() {
    let (mut peer, server, mut request) = open_scope().await;
    send(&mut peer, [frame(ChannelRequest, 7, 1, b"")]).await;
    let late = opened(&mut request.events).await.responder;
    request.scope.finish();
    request.scope.respond("late".into());
    late.answer("late".into());
    drop(server);
    expect(&mut peer, [frame(ResponseFinish, 7, 0, b"")]).await;
    assert_eq!(peer.receive().await, None);
}

#[actix_rt::test]
async fn a_client_gets_main_stream_and_channel_frames_in_their_order() {
    let (mut peer, link) = Link::pair();
    let (scope, events) = Client::start(link).open("run".into());
    scope.open_in_order("feed".into());
    expect(&mut peer, [frame(Request, 1, 0, b"run"), frame(ChannelRequest, 1, 1, b"feed")]).await;
    let sent = [Response, ChannelResponse, Response, ChannelResponseFinish, ResponseFinish];
    send(&mut peer, sent.map(|frame_type| frame(frame_type, 1, 1, b""))).await;
    let received = events.map(|event| match event {
        Event::Response(_) => Response,
        Event::Reply(..) => ChannelResponse,
        Event::ReplyFinished(_) => ChannelResponseFinish,
        Event::Finished => ResponseFinish,
        Event::Opened(_) | Event::Signal(..) => ChannelRequest,
    });
    assert_eq!(received.collect::<Vec<_>>().await, sent);
}

#[actix_rt::test]
async fn closing_the_connection_ends_scopes_and_channels_without_finishes() {
    let (peer, link) = Link::pair();
    let (scope, mut events) = Client::start(link).open("run".into());
    let replies = scope.open("call".into());
    drop(peer);
    assert_eq!(replies.one().await, Err(Unanswered::Ended));
    assert!(events.next().await.is_none());
}

#[actix_rt::test]
async fn the_link_closes_when_the_client_drops_its_last_scope() {
    let (near, far) = Link::pair();
    let scope = Client::start(near).open("run".into());
    let mut server = Server::start(far);
    let mut request = server.next().await.unwrap();
    drop(scope);
    assert!(request.events.next().await.is_none());
    assert!(server.next().await.is_none());
}

#[actix_rt::test]
async fn a_channel_past_the_limit_gets_a_bare_finish() {
    let (mut peer, _server, _request) = open_scope().await;
    let limit = MAX_CHANNELS as u32;
    send(&mut peer, (0..=limit).map(|channel| frame(ChannelRequest, 7, channel, b"x"))).await;
    expect(&mut peer, [frame(ChannelResponseFinish, 7, limit, b"")]).await;
}

#[actix_rt::test]
async fn a_paced_server_stops_reading_from_a_client_that_never_reads() {
    const REQUESTS: u32 = 5000;
    let (mut peer, link) = Link::pair();
    let mut server = Server::start_paced(link);
    actix::spawn(async move { while server.next().await.is_some() {} });
    let mut sent = 0;
    for _ in 0..REQUESTS {
        let ask = peer.send(frame(Request, sent, 0, b"ask"));
        sent += u32::from(ask.now_or_never().is_some());
        tokio::task::yield_now().await;
    }
    assert!(sent < REQUESTS / 5, "{sent}");
    expect(&mut peer, (0..sent).map(|scope| frame(ResponseFinish, scope, 0, b""))).await;
}

#[actix_rt::test]
async fn a_length_past_the_limit_ends_a_socket_link_before_the_frame_has_come() {
    let (mut peer, socket) = UnixStream::pair().unwrap();
    tokio::io::AsyncWriteExt::write_u32(&mut peer, u32::MAX).await.unwrap();
    assert_eq!(Link::socket(socket).unwrap().receive().await, None);
}

#[actix_rt::test]
async fn dropping_the_replies_cancels_the_channel() {
    let (near, far) = Link::pair();
    let (scope, _events) = Client::start(near).open("run".into());
    let replies = scope.open("call".into());
    let mut request = Server::start(far).next().await.unwrap();
    let responder = opened(&mut request.events).await.responder;
    let mut cancelled = Box::pin(responder.cancelled());
    assert!((&mut cancelled).now_or_never().is_none());
    drop(replies);
    cancelled.await;
    assert!(matches!(
        request.events.next().await,
        Some(Event::Signal(_, purser_wire::Signal::Cancel))
    ));
}

#[actix_rt::test]
async fn a_paced_stream_waits_for_credit_once_it_has_had_any() {
    let (mut peer, _server, mut request) = open_scope().await;
    let credit = |channel| frame(ChannelRequest, 7, channel, &[129, 0, 0, 0, 1, 0, 0, 0, 4]);
    send(&mut peer, [frame(ChannelRequest, 7, 1, b"stream"), credit(2)]).await;
    let mut responder = opened(&mut request.events).await.responder;
    expect(&mut peer, [frame(ChannelResponseFinish, 7, 2, b"")]).await;

    let mut sending = Box::pin(responder.send_paced("four".into()));
    assert!((&mut sending).now_or_never().is_none());
    request.scope.flushed().await;
    assert!((&mut sending).now_or_never().is_none());
    send(&mut peer, [credit(3)]).await;
    assert!(sending.await);
}

async fn admit(first: Frame) -> Result<String, AuthorizationError> {
    let (near, far) = UnixStream::pair().unwrap();
    let dial = async {
        let mut dialer = Link::dial_websocket("ws://localhost/", near).await.unwrap();
        send(&mut dialer, [first]).await;
        dialer
    };
    let identify = |credential: &SecretString| {
        Some(credential.expose_secret().to_owned()).filter(|c| c != "stranger")
    };
    let (mut dialer, admitted) = tokio::join!(dial, Link::accept_remote(far, identify));
    let admitted = admitted.map(|(_link, identity)| identity);
    assert_eq!(dialer.receive().await, None, "nothing answers an authorization");
    admitted
}

#[actix_rt::test]
async fn a_direct_credential_yields_an_identity_even_when_it_is_empty() {
    assert_eq!(admit(frame(Authorization, 9, 9, b"\0token")).await.unwrap(), "token");
    assert_eq!(admit(frame(Authorization, 0, 0, b"\0")).await.unwrap(), "");
}

#[actix_rt::test]
async fn rejection_is_a_close_with_no_frame() {
    assert_eq!(
        admit(frame(Authorization, 0, 0, b"\0stranger")).await,
        Err(AuthorizationError::Unknown)
    );
    for malformed in [&b"\x01brokered"[..], b"", b"\0\xff"] {
        assert_eq!(
            admit(frame(Authorization, 0, 0, malformed)).await,
            Err(AuthorizationError::Malformed)
        );
    }
    assert_eq!(admit(frame(Request, 1, 0, b"\0token")).await, Err(AuthorizationError::Malformed));
}

#[actix_rt::test]
async fn any_later_authorization_closes_the_connection() {
    let (peer, mut server, _request) = open_scope().await;
    let mut peer = peer.authorize(&"again".into()).await.unwrap();
    assert!(server.next().await.is_none());
    assert_eq!(peer.receive().await, None);
}
