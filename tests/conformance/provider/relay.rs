//! What passes between the client and the proxy.

use bytes::Bytes;
use purser_wire::FrameType::*;
use purser_wire::MAX_MESSAGE;

use crate::harness::*;

#[actix_rt::test]
async fn the_proxys_frames_keep_their_order_across_the_main_stream_and_the_channels() {
    for kind in [AGENT, TOOL] {
        let Run { mut client, mut proxy, processes: _alive, .. } = Run::running(kind).await;
        let asked = client.open(kind.work.0, "work").await;
        let relayed = proxy.expect(ChannelRequest, kind.work.1, "work").await;
        for _ in 0..40 {
            proxy.respond(kind.active.1, "").await;
            proxy.send(ChannelResponse, relayed, tagged(0, "piece")).await;
            proxy.open(CHECKPOINT, "changed").await;
            proxy.respond(kind.inactive.1, "{ }").await;
        }
        proxy.finish(relayed).await;
        for _ in 0..40 {
            client.expect(Response, kind.active.0, "").await;
            assert_eq!(client.expect(ChannelResponse, 0, "piece").await, asked);
            client.expect(ChannelRequest, CHECKPOINT, "changed").await;
            client.expect(Response, kind.inactive.0, "{ }").await;
        }
        client.expect_finish(asked).await;
    }
}

#[actix_rt::test]
async fn the_clients_frames_keep_their_order_across_requests_and_answers() {
    let mut run = Run::running(AGENT).await;
    let asked = run.proxy.open(3, "call").await;
    let relayed = run.client.expect(ChannelRequest, 8, "call").await;
    for _ in 0..40 {
        run.client.open(AGENT.feed.0, "values").await;
        run.client.send(ChannelResponse, relayed, tagged(0, "piece")).await;
    }
    run.client.finish(relayed).await;
    for _ in 0..40 {
        run.proxy.expect(ChannelRequest, AGENT.feed.1, "values").await;
        assert_eq!(run.proxy.expect(ChannelResponse, 0, "piece").await, asked);
    }
    run.proxy.expect_finish(asked).await;
}

#[actix_rt::test]
async fn a_signal_reaches_the_matching_channel_in_both_directions() {
    let mut run = Run::running(AGENT).await;
    run.expect_nothing().await;
    let asked = run.client.open(AGENT.work.0, "").await;
    let relayed = run.proxy.next(ChannelRequest).await.channel;
    assert_ne!(asked, relayed);
    let cancel = run.client.open(CANCEL, asked.to_be_bytes()).await;
    run.client.expect_finish(cancel).await;
    run.proxy.expect(ChannelRequest, CANCEL, relayed.to_be_bytes()).await;

    let asked = run.proxy.open(5, "").await;
    let relayed = run.client.expect(ChannelRequest, 10, "").await;
    assert_ne!(asked, relayed);
    run.proxy.open(CREDIT, [asked, 9].map(u32::to_be_bytes).concat()).await;
    run.client.expect(ChannelRequest, CREDIT, [relayed, 9].map(u32::to_be_bytes).concat()).await;
}

#[actix_rt::test]
async fn halves_without_an_id_and_unserved_channels_get_a_bare_finish() {
    let mut run = Run::running(TOOL).await;
    for tag in [1, 2, 3, 4, 5, 7, 13, 15] {
        let channel = run.client.open(tag, [0; 4]).await;
        run.client.expect_finish(channel).await;
    }
    for tag in [0, 1, OUTPUT, STATUS] {
        let channel = run.proxy.open(tag, [0; 3]).await;
        run.proxy.expect_finish(channel).await;
    }
    run.expect_nothing().await;
}

#[actix_rt::test]
async fn a_proxys_false_words_never_reach_the_main_stream() {
    const CHUNK: (u8, u8) = (7, 2);
    let (mut run, feed) = Run::feeding(AGENT).await;
    for tag in [AGENT.active.1, CHUNK.1, AGENT.inactive.1, 0] {
        run.proxy.respond(tag, "{}").await;
    }
    run.proxy.answer(feed, 0, "").await;
    run.client.json(Response, 0).await;

    for tag in [CHUNK.1, AGENT.inactive.1, 0, 77, AGENT.active.1, AGENT.active.1, CHUNK.1] {
        run.proxy.respond(tag, "{}").await;
    }
    run.client.expect(Response, AGENT.active.0, "").await;
    run.client.expect(Response, CHUNK.0, "{}").await;
    run.expect_nothing().await;
}

#[actix_rt::test]
async fn a_proxy_is_read_no_further_while_the_client_holds_too_much_of_what_it_sent() {
    let mut run = Run::running(AGENT).await;
    run.proxy.respond(AGENT.active.1, "").await;
    run.client.next(Response).await;
    let mut chunk = vec![0; MAX_MESSAGE];
    chunk[0] = 2;
    let chunk = Bytes::from(chunk);
    for _ in 0..3 {
        run.proxy.send(Response, 0, chunk.clone()).await;
    }
    let held = [run.client.next(Response).await, run.client.next(Response).await];
    run.client.expect_nothing().await;
    drop(held);
    assert_eq!(run.client.next(Response).await.payload.len(), MAX_MESSAGE);
}

#[actix_rt::test]
async fn a_dead_containers_run_finishes_however_much_of_its_output_the_client_holds() {
    let Run { mut client, mut proxy, processes, .. } = Run::running(AGENT).await;
    proxy.respond(AGENT.active.1, "").await;
    client.next(Response).await;
    let chunk = Bytes::from(vec![2; MAX_MESSAGE]);
    for _ in 0..3 {
        proxy.send(Response, 0, chunk.clone()).await;
    }
    let _held = [client.next(Response).await, client.next(Response).await];
    drop(proxy);
    processes.exit(purser_wire::payload::run::Exit::Signal(9));
    client.next(Response).await;
    client.next(ResponseFinish).await;
}
