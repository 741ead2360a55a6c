//! SHA-256 digests. Only these, never a document's own text, become file names in the store.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use super::ImageError;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub(super) struct Digest([u8; 32]);

impl Digest {
    pub(super) fn of(content: impl AsRef<[u8]>) -> Self {
        Self(Sha256::digest(content).into())
    }

    pub(super) fn hex(&self) -> String {
        hex::encode(self.0)
    }

    pub(super) fn verify(self, actual: Self) -> Result<(), ImageError> {
        if self == actual { Ok(()) } else { Err(ImageError::Mismatch(self.to_string())) }
    }
}

impl FromStr for Digest {
    type Err = ImageError;

    fn from_str(text: &str) -> Result<Self, ImageError> {
        let digits = text.strip_prefix("sha256:").filter(|hex| !hex.contains(char::is_uppercase));
        let bytes = digits.and_then(|digits| hex::FromHex::from_hex(digits).ok());
        bytes.map(Self).ok_or_else(|| ImageError::Digest(text.to_owned()))
    }
}

impl TryFrom<String> for Digest {
    type Error = ImageError;

    fn try_from(text: String) -> Result<Self, ImageError> {
        text.parse()
    }
}

impl From<Digest> for String {
    fn from(digest: Digest) -> Self {
        digest.to_string()
    }
}

impl From<Sha256> for Digest {
    fn from(hasher: Sha256) -> Self {
        Self(hasher.finalize().into())
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sha256:{}", self.hex())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_sha256_and_64_lower_case_hex_digits_is_a_digest() {
        let good = Digest::of("x").to_string();
        assert_eq!(good.parse::<Digest>().unwrap().to_string(), good);
        let climbing = format!("sha256:{}a", "../".repeat(21));
        let upper = format!("sha256:{}", "A".repeat(64));
        for bad in [&good[..70], &good[7..], &good.replace("sha256", "sha512"), &climbing, &upper] {
            assert!(bad.parse::<Digest>().is_err(), "{bad}");
        }
    }
}
