//! `purser vault`. With no daemon up, the same vault is opened in this process.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use purser_daemon::api::methods::*;
use purser_daemon::api::{Edited, KeyListing, MAX_VALUE, REFRESH, SlotListing, Version};
use purser_daemon::config::VaultKey;
use purser_wire::payload::secret::Secret;

use super::daemon::Address;
use super::{UsageError, input, output};
use crate::config::Search;

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Set a key to a single value, read from standard input, a hidden prompt or a file
    Set {
        #[command(flatten)]
        value: NewValue,
        /// Replace only this one of its values
        #[arg(long)]
        slot: Option<u32>,
    },
    /// Add a value to a key, so that one more container can hold the key at a time
    Add(NewValue),
    /// Let a program in a container log in, and store its login in the key
    Capture {
        key: VaultKey,
        /// How long to wait for the login
        #[arg(long, default_value = "10m", value_parser = humantime::parse_duration)]
        timeout: Duration,
    },
    /// Print a value
    Get {
        key: VaultKey,
        /// Which of its values, if it has several
        #[arg(long)]
        slot: Option<u32>,
        /// A version from its history
        #[arg(long, conflicts_with = "slot")]
        version: Option<i64>,
    },
    /// List the keys and who holds them, with no values
    Ls {
        /// Print a JSON array
        #[arg(long)]
        json: bool,
    },
    /// Remove a key's values. Its history stays, so `restore` can undo this
    Rm {
        key: VaultKey,
        /// Only this one of its values
        #[arg(long)]
        slot: Option<u32>,
        /// Erase the history too
        #[arg(long)]
        purge: bool,
    },
    /// List a key's last versions, with no values
    History {
        key: VaultKey,
        /// Print a JSON array
        #[arg(long)]
        json: bool,
    },
    /// Make an earlier version current again
    Restore {
        key: VaultKey,
        /// [default: the newest that is not current]
        version: Option<i64>,
    },
    /// Re-encrypt the vault with a new key
    Rekey {
        /// Use the key in this file, which is created if it is missing, and leave the current key
        /// file unchanged
        #[arg(long, value_name = "FILE")]
        to: Option<PathBuf>,
    },
}

#[derive(clap::Args)]
pub(super) struct NewValue {
    key: VaultKey,
    /// Take this file's exact contents
    #[arg(long)]
    file: Option<PathBuf>,
    /// Store the value as JSON rather than as text, for a native program
    #[arg(long)]
    as_json: bool,
    /// Catches a value given as an argument, so that clap does not print it in its error.
    #[arg(hide = true)]
    in_arguments: Vec<String>,
}

pub(super) async fn run(command: Command, config: Option<&Path>) -> Result<()> {
    let address = Address::of(config, Search::Everywhere)?;
    match command {
        Command::Set { value, slot } => insert(&address, value, false, slot).await,
        Command::Add(value) => insert(&address, value, true, None).await,
        Command::Capture { key, timeout } => capture(&address, key, timeout).await,
        Command::Get { key, slot, version } => {
            let value =
                address.connect_or_open().await?.one(VaultGet { key, slot, version }).await?;
            let text = value.expose_text();
            // A pipe gets the exact value, so that it can be set again or compared.
            output::untrusted(&if io::stdout().is_terminal() {
                format!("{}\n", text.trim_end())
            } else {
                text.into()
            })
        }
        Command::Ls { json } => {
            let keys = address.connect_or_open().await?.all(VaultList {}).await?;
            if json { output::json(&keys) } else { print_keys(&keys) }
        }
        Command::Rm { key, slot, purge } => {
            let delete = VaultDelete { key: key.clone(), slot, purge };
            address.connect_or_open().await?.one(delete).await?;
            let history = if purge {
                "erased".to_owned()
            } else {
                format!("kept; `purser vault restore {key}` undoes this")
            };
            output::line(format_args!("removed {key}; its history is {history}"))
        }
        Command::History { key, json } => {
            let versions = address.connect_or_open().await?.all(VaultHistory { key }).await?;
            if json { output::json(&versions) } else { print_history(&versions) }
        }
        Command::Restore { key, version } => {
            let restore = VaultRestore { key: key.clone(), version };
            report(&key, &address.connect_or_open().await?.one(restore).await?)
        }
        Command::Rekey { to } => rekey(&address, to).await,
    }
}

async fn capture(address: &Address, key: VaultKey, timeout: Duration) -> Result<()> {
    let seconds = timeout.as_secs().try_into().unwrap_or(u32::MAX);
    let daemon = address.connect().await?;
    let mut steps = daemon.call(VaultCapture { key: key.clone(), seconds });
    while let Some(step) = steps.next().await? {
        match step {
            Capturing::Waiting => output::note(format_args!(
                "for {}, any container that holds {key} may replace its login; now run the program's login command in one, as with `purser exec AGENT -- COMMAND`",
                humantime::format_duration(timeout)
            )),
            Capturing::Stored { holder, has_file } => {
                output::line(format_args!("stored {key}: the login of {holder}"))?;
                if !has_file {
                    output::note(
                        "note: only its tokens are stored, since the program did not save them in the secret's `file`; check that path",
                    );
                }
            }
        }
    }
    Ok(())
}

async fn rekey(address: &Address, to: Option<PathBuf>) -> Result<()> {
    let state = address.connect_or_open().await?;
    let key_file = std::path::absolute(to.as_ref().unwrap_or(&address.paths.vault_key_file))?;
    let advice = if to.is_some() {
        state.all(StateReseal { key_file: key_file.clone() }).await?;
        "before the next start, name that file in `[vault] key_file`, and in the `LoadCredential=` of a service that has one".to_owned()
    } else {
        let old = state.one(StateRenewKey { key_file: key_file.clone() }).await?;
        format!("earlier backups need the old key, which is now in {}", old.display())
    };
    output::line(format_args!("the vault's key is now the one in {}; {advice}", key_file.display()))
}

async fn insert(address: &Address, new: NewValue, add: bool, slot: Option<u32>) -> Result<()> {
    // Read first, so that a prompt does not hold the folder's lock.
    let value = new.read()?;
    let insert = VaultInsert { key: new.key.clone(), value, add, slot };
    report(&new.key, &address.connect_or_open().await?.one(insert).await?)?;
    if let Some(file) = &new.file {
        output::note(format_args!(
            "note: if this login rotates, its first use here spends the copy in {}; log in again there if you need both",
            file.display()
        ));
    }
    Ok(())
}

impl NewValue {
    fn read(&self) -> Result<Secret> {
        if !self.in_arguments.is_empty() {
            let advice = "a value is never taken from the command line, which other users can see; give it on standard input or with `--file`";
            return Err(UsageError(advice.to_owned()).into());
        }
        let text = match &self.file {
            Some(path) => {
                let file =
                    File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
                input::text(file, MAX_VALUE, &path.display().to_string())?
            }
            None if io::stdin().is_terminal() => {
                rpassword::prompt_password(format!("Value of {}: ", self.key))?
            }
            None => without_final_newline(input::text(
                io::stdin(),
                MAX_VALUE + "\r\n".len(),
                "the value",
            )?),
        };
        if !self.as_json {
            return Ok(Secret::from_text(&text));
        }
        let advice = "the value is not JSON; without `--as-json` it is stored as text";
        Ok(Secret::from_json(text.as_bytes()).ok_or_else(|| UsageError(advice.to_owned()))?)
    }
}

fn without_final_newline(mut text: String) -> String {
    let line = text.strip_suffix('\n').map(|line| line.strip_suffix('\r').unwrap_or(line));
    text.truncate(line.unwrap_or(&text).len());
    text
}

fn report(key: &VaultKey, Edited { stored, emptied }: &Edited) -> Result<()> {
    if !emptied.is_empty() {
        output::note(format_args!(
            "note: the key's other values are now only in `purser vault history {key}`"
        ));
    }
    stored.iter().try_for_each(|(slot, version)| {
        output::line(format_args!("stored {key}: slot {slot}, version {version}"))
    })
}

fn print_keys(keys: &[KeyListing]) -> Result<()> {
    let rows = keys.iter().flat_map(|KeyListing { key, slots, waiting }| {
        slots.iter().map(move |value| {
            let holder = value.holder.clone().unwrap_or_else(|| "-".to_owned());
            [
                key.to_string(),
                value.slot.to_string(),
                value.version.to_string(),
                holder,
                waiting.join(", "),
                remarks(value),
            ]
        })
    });
    output::table(["KEY", "SLOT", "VERSION", "HOLDER", "WAITING", ""], rows)
}

fn remarks(SlotListing { unheard, given_up, refused, stalled, .. }: &SlotListing) -> String {
    let remarks = [
        stalled.as_ref().map(|disk| format!("its holder is waiting for {disk}")),
        given_up.then(|| "given up: a program took the tokens out of its copy".to_owned()),
        refused.as_ref().map(|why| format!("refused: {why}")),
        unheard.as_deref().map(|holder| match holder {
            REFRESH => "may be spent: a refresh was sent, and no answer was stored".to_owned(),
            holder => format!("may be spent: {holder} died without handing it back"),
        }),
    ];
    remarks.into_iter().flatten().collect::<Vec<_>>().join(". ")
}

fn print_history(versions: &[Version]) -> Result<()> {
    let rows = versions.iter().map(|Version { version, slot, current, origin, written_at }| {
        let written = SystemTime::UNIX_EPOCH + Duration::from_secs(written_at.unsigned_abs());
        let written = humantime::format_rfc3339_seconds(written).to_string();
        [
            version.to_string(),
            slot.to_string(),
            written,
            origin.to_string(),
            if *current { "current" } else { "" }.into(),
        ]
    });
    output::table(["VERSION", "SLOT", "WRITTEN", "HOW", ""], rows)
}

#[cfg(test)]
mod tests {
    use super::without_final_newline;

    #[test]
    fn one_final_newline_of_either_kind_is_dropped() {
        let read = ["a", "a\n", "a\r\n", "a\n\n", "a\r"]
            .map(|text| without_final_newline(text.to_owned()));
        assert_eq!(read, ["a", "a", "a", "a\n", "a\r"]);
    }
}
