//! An ordinary MCP server, with a login that rotates each time that it is used.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::{env, fs};

use anyhow::{Context, Result};
use rmcp::handler::server::wrapper::Parameters;
use rmcp::model::{Implementation, ServerCapabilities, ServerConfig};
use rmcp::{ServerHandler, ServiceExt, schemars, tool, tool_handler, tool_router};
use serde::Deserialize;
use tempfile::NamedTempFile;

pub(super) async fn serve() -> Result<()> {
    let example = Example { token_file: Mutex::new(env::var_os("TOKEN_FILE").map(PathBuf::from)) };
    example.serve(rmcp::transport::stdio()).await?.waiting().await?;
    Ok(())
}

struct Example {
    /// Locked for the whole of a rotation, since a token may be spent only once.
    token_file: Mutex<Option<PathBuf>>,
}

#[derive(Deserialize, schemars::JsonSchema)]
struct Echo {
    text: String,
}

#[derive(Deserialize, schemars::JsonSchema)]
struct Add {
    a: f64,
    b: f64,
}

#[tool_router]
impl Example {
    #[tool(description = "Returns the text that it is given")]
    fn echo(&self, Parameters(Echo { text }): Parameters<Echo>) -> String {
        text
    }

    #[tool(description = "Adds two numbers")]
    fn add(&self, Parameters(Add { a, b }): Parameters<Add>) -> String {
        (a + b).to_string()
    }

    #[tool(description = "Spends the single-use token, and saves the one that replaces it")]
    fn spend(&self) -> Result<String, String> {
        let file = self.token_file.lock().unwrap_or_else(PoisonError::into_inner);
        let file =
            file.as_ref().ok_or("TOKEN_FILE is not set; set it to a rotating secret's file")?;
        let (spent, issued) =
            rotate(file).map_err(|error| format!("{}: {error:#}", file.display()))?;
        Ok(format!("spent {spent}, issued {issued}"))
    }
}

#[tool_handler]
impl ServerHandler for Example {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("purser-example", env!("CARGO_PKG_VERSION")))
    }
}

/// Replaces the token `STEM-N` with `STEM-N+1`, and returns both numbers.
fn rotate(file: &Path) -> Result<(u64, u64)> {
    let malformed = "the token does not end in `-` and a number";
    let token = fs::read_to_string(file)?;
    let (stem, number) = token.trim_end().rsplit_once('-').context(malformed)?;
    let spent: u64 = number.parse().ok().context(malformed)?;
    let issued = spent.checked_add(1).context("the tokens have run out")?;
    let mut next = NamedTempFile::new_in(file.parent().unwrap_or(file))?;
    write!(next, "{stem}-{issued}")?;
    next.persist(file)?;
    Ok((spent, issued))
}
