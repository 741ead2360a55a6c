//! A server that signs in by itself. It prints a link, and waits for the redirect on its container's
//! loopback, which no browser can reach.

use anyhow::{Context, Result, ensure};
use purser_daemon::api::methods::{LoginRedirect, LoginWatch};
use purser_daemon::api::{Control, Responses, Watched};
use purser_daemon::config::is_loopback;
use reqwest::Url;
use tokio::time::timeout;

use super::Browser;
use super::callback::{Callback, PATIENCE, parameter};
use crate::cli::output;

/// A sign-in link that a program printed, and the redirect URL in that link.
#[derive(Debug, PartialEq)]
struct Link {
    url: Url,
    callback: Url,
}

impl Link {
    fn in_line(line: &str) -> Option<Self> {
        let ends_link = |c: char| c.is_whitespace() || c.is_control() || "\"'<>()\\".contains(c);
        line.split(ends_link).find_map(|word| {
            let url: Url = word[word.find("http")?..].parse().ok()?;
            let callback: Url = parameter(&url, "redirect_uri")?.parse().ok()?;
            let is_local = |url: &Url| url.scheme() == "http" && is_loopback(url);
            let is_safe = url.scheme() == "https" || is_local(&url);
            (is_safe && is_local(&callback) && callback.port() != Some(0))
                .then_some(Self { url, callback })
        })
    }
}

/// Starts the tool again, and delivers one redirect to it. The tool has no start timeout until the
/// result is dropped.
pub(crate) async fn sign_in(
    daemon: &Control,
    watch: LoginWatch,
    browser: Browser,
) -> Result<Responses<Watched>> {
    output::note(format_args!(
        "Restarting tool {}, and waiting for it to print a link.",
        watch.tool
    ));
    let mut tool = daemon.call(watch);
    let silent = "the tool printed no sign-in link within 10 minutes; see `purser logs`";
    let (run, link) = timeout(PATIENCE, first_link(&mut tool)).await.ok().context(silent)??;
    let mut callback = Callback::listen(link.callback).await?;
    browser.show(&link.url)?;
    let redirect = tokio::select! {
        redirect = callback.wait(parameter(&link.url, "state")) => redirect?,
        why = ended(&mut tool) => return Err(why),
    };
    let mut url = callback.url().clone();
    url.set_query(redirect.url.query());
    let status = daemon.one(LoginRedirect { run, url: url.into() }).await;
    redirect.report(status.as_ref().is_ok_and(|status| *status < 400)).await;
    let status = status.context("the tool did not take the browser's answer")?;
    ensure!(status < 400, "the tool answered the browser with HTTP {status}; see `purser logs`");
    Ok(tool)
}

async fn first_link(tool: &mut Responses<Watched>) -> Result<(String, Link)> {
    loop {
        match next(tool).await? {
            Watched::Printed { run, line } => {
                if let Some(link) = Link::in_line(&line) {
                    return Ok((run, link));
                }
            }
            Watched::Started => output::note(
                "It has started without one, and may be signed in already. If it signs in at its \
                 first call, make that call now. Ctrl-C ends the wait.",
            ),
        }
    }
}

async fn ended(tool: &mut Responses<Watched>) -> anyhow::Error {
    loop {
        if let Err(why) = next(tool).await {
            return why;
        }
    }
}

async fn next(tool: &mut Responses<Watched>) -> Result<Watched> {
    tool.next().await?.context("the tool has stopped")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_web_link_that_leads_back_to_loopback_is_taken_from_a_programs_output() {
        let link = "https://a.test/auth?redirect_uri=http%3A%2F%2Flocalhost%3A3334%2Fdone&state=1";
        for line in
            [link.into(), format!("\x1b[4m{link}\x1b[0m"), format!(r#"{{"url":"{link}\n"}}"#)]
        {
            let found = Link::in_line(&line).unwrap();
            assert_eq!(found.url.as_str(), link);
            assert_eq!(found.callback.as_str(), "http://localhost:3334/done");
        }
        for line in [
            "listening on http://localhost:3334",
            "https://a.test/?redirect_uri=https://b.test/",
            "https://a.test/?redirect_uri=http://0.0.0.0:3334/",
            "http://a.test/?redirect_uri=http://localhost:3334/",
            "httpx:run?redirect_uri=http://localhost:3334/",
        ] {
            assert_eq!(Link::in_line(line), None, "{line}");
        }
    }
}
