//! `purser schema`.

use anyhow::Result;

use super::output;

pub(super) fn run() -> Result<()> {
    output::write(include_bytes!("../config/schema.json"))
}
