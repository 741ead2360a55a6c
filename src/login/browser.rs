//! Shows a sign-in link to the user.

use std::env;
use std::process::{Command, Stdio};

use anyhow::Result;
use reqwest::Url;

use crate::cli::output;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Browser {
    /// `$BROWSER`, or else the desktop's.
    Open,
    /// The link is only printed.
    None,
}

impl Browser {
    /// The caller has checked that `link` is HTTP or HTTPS, since a desktop runs programs for other
    /// schemes.
    pub(super) fn show(self, link: &Url) -> Result<()> {
        let is_open = self == Self::Open && commands().any(|line| open(&line, link).is_some());
        output::note(match is_open {
            true => "Sign in with the browser. If none has opened, use this link:",
            false => "Open this link in a browser, and sign in:",
        });
        output::line(link)?;
        output::note(
            "If that browser is on another machine, its last page will not load. Paste that page's address here.",
        );
        Ok(())
    }
}

/// `$BROWSER` is a list of command lines, with colons between them.
fn commands() -> impl Iterator<Item = String> {
    let is_set = |name| env::var_os(name).is_some_and(|value| !value.is_empty());
    let desktops =
        [("WSL_DISTRO_NAME", "wslview"), ("WAYLAND_DISPLAY", "xdg-open"), ("DISPLAY", "xdg-open")];
    let desktops = desktops.into_iter().filter(move |(name, _)| is_set(*name));
    let chosen =
        Vec::from_iter(env::var("BROWSER").unwrap_or_default().split(':').map(String::from));
    chosen.into_iter().chain(desktops.map(|(_, command)| command.into()))
}

/// The link takes the place of `%s`, or else goes last. No shell sees it.
fn open(line: &str, link: &Url) -> Option<std::process::Child> {
    let words = shlex::split(line)?;
    let (program, arguments) = words.split_first()?;
    let mut command = Command::new(program);
    command.args(arguments.iter().map(|word| if word == "%s" { link.as_str() } else { word }));
    command.args((!arguments.iter().any(|word| word == "%s")).then_some(link.as_str()));
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().ok()
}
