//! Which identity a token stands for. Only digests are kept.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use purser_wire::{MAX_CREDENTIAL, trim_credential};
use secrecy::{ExposeSecret, SecretString};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::ListenError;
use crate::Identity;

/// A token alone lets a peer run code here, and guesses are not rate-limited, so it must be long.
const MIN_TOKEN: usize = 16;

pub(super) struct Tokens(Vec<([u8; 32], Identity)>);

impl Tokens {
    pub(super) fn read<'a>(
        files: impl IntoIterator<Item = (Identity, &'a Path)>,
    ) -> Result<Self, ListenError> {
        let (mut tokens, mut read) = (Vec::new(), Vec::<&Path>::new());
        for (identity, file) in files {
            let digest = digest_of(file)
                .map_err(|why| ListenError::Token { identity: identity.to_string(), why })?;
            if let Some(earlier) = tokens.iter().position(|(other, _)| *other == digest) {
                return Err(ListenError::SharedToken(read[earlier].into(), file.into()));
            }
            tokens.push((digest, identity));
            read.push(file);
        }
        Ok(Self(tokens))
    }

    /// The time that this takes depends on neither the tokens' lengths nor their contents.
    pub(super) fn identify(&self, token: &SecretString) -> Option<Identity> {
        let presented = Sha256::digest(token.expose_secret());
        let matches = self.0.iter().filter(|(digest, _)| digest.ct_eq(&presented).into());
        matches.map(|(_, identity)| identity).fold(None, |_, found| Some(found)).cloned()
    }
}

fn digest_of(file: &Path) -> Result<[u8; 32], String> {
    let text =
        File::open(file).and_then(|it| io::read_to_string(it.take(2 * MAX_CREDENTIAL as u64)));
    let text = SecretString::from(text.map_err(|error| error.to_string())?);
    let token = trim_credential(text.expose_secret());
    if !(MIN_TOKEN..=MAX_CREDENTIAL).contains(&token.len()) || token.contains(char::is_control) {
        return Err(format!("a token is one line of {MIN_TOKEN} to {MAX_CREDENTIAL} characters"));
    }
    Ok(Sha256::digest(token).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    const TOKEN: &str = "0123456789abcdef";

    fn read(contents: &[&str]) -> Result<Tokens, ListenError> {
        let folder = tempfile::tempdir().unwrap();
        let files: Vec<_> =
            (0..contents.len()).map(|n| folder.path().join(n.to_string())).collect();
        files.iter().zip(contents).for_each(|(file, text)| std::fs::write(file, text).unwrap());
        let identities = (0..).map(|n: u8| Identity::remote(n.to_string()));
        Tokens::read(identities.zip(files.iter().map(|file| &**file)))
    }

    #[test]
    fn a_token_file_reads_the_same_however_an_editor_saved_it() {
        let tokens =
            read(&["another token, long enough", &format!("\u{feff} {TOKEN}\r\n\r\n")]).unwrap();
        assert_eq!(tokens.identify(&TOKEN.into()), Some(Identity::remote("1")));
        for wrong in ["", &TOKEN[1..], &format!("{TOKEN}0")] {
            assert_eq!(tokens.identify(&wrong.into()), None);
        }
    }

    #[test]
    fn an_empty_short_or_shared_token_is_refused_without_being_shown() {
        let two_lines = format!("# mine\n{TOKEN}");
        for contents in [&["\n"][..], &["0123"], &[&two_lines], &[TOKEN, TOKEN]] {
            let error = read(contents).err().expect("a refusal").to_string();
            assert!(!error.contains("0123"), "{error}");
        }
    }
}
