//! A provider that shuts down.

use purser_wire::FrameType::*;

use crate::harness::*;

fn close(run: &Run) {
    let provider = run.host.provider.clone();
    actix_rt::spawn(async move { provider.close().await });
}

async fn active() -> Run {
    let mut run = Run::running(TOOL).await;
    run.proxy.respond(TOOL.active.1, "").await;
    run.client.expect(Response, TOOL.active.0, "").await;
    run
}

async fn expect_program_ended_then_kill(mut run: Run) {
    let asked = run.proxy.expect(ChannelRequest, CHECKPOINT, "").await;
    assert!(!run.processes.killed.is_cancelled());
    run.proxy.answer(asked, 0, "{}").await;
    run.expect_kill_and_finish().await;
}

#[actix_rt::test]
async fn an_idle_container_is_stopped_at_once() {
    let run = Run::running(TOOL).await;
    close(&run);
    expect_program_ended_then_kill(run).await;
}

#[actix_rt::test]
async fn an_active_container_is_stopped_once_its_values_are_handed_back() {
    let mut run = active().await;
    close(&run);
    run.expect_nothing().await;
    assert!(!run.processes.killed.is_cancelled());
    run.proxy.respond(TOOL.inactive.1, r#"{"KEY":"new"}"#).await;
    run.client.expect(Response, TOOL.inactive.0, r#"{"KEY":"new"}"#).await;
    expect_program_ended_then_kill(run).await;
}

#[actix_rt::test]
async fn a_container_that_stays_active_gives_a_last_checkpoint() {
    let mut run = active().await;
    tokio::time::pause();
    close(&run);
    let asked = run.proxy.expect(ChannelRequest, CHECKPOINT, "").await;
    tokio::time::resume();
    run.proxy.answer(asked, 0, r#"{"KEY":"new"}"#).await;
    run.client.expect(ChannelRequest, CHECKPOINT, r#"{"KEY":"new"}"#).await;
    run.expect_kill_and_finish().await;
}
