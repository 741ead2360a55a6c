//! Builds the proxy as a static binary, which `purser` embeds and starts as PID 1 of any image.
//!
//! It takes a cargo run of its own: `crt-static` applies to a whole build, and `cargo install`
//! reads no `.cargo/config.toml`.

use std::env::{self, VarError};
use std::error::Error;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

const SOURCES: [&str; 5] =
    ["actors/proxy", "actors/copy", "actors/mcp", "actors/wire", "Cargo.lock"];

fn main() -> Result<(), Box<dyn Error>> {
    for source in SOURCES {
        println!("cargo::rerun-if-changed={source}");
    }
    println!("cargo::rerun-if-env-changed=CLIPPY_ARGS");

    let out = PathBuf::from(env::var("OUT_DIR")?);
    let proxy = out.join("purser-proxy");
    if env::var_os("CLIPPY_ARGS").is_some() {
        // Clippy links nothing, so any file will do.
        fs::write(&proxy, [])?;
    } else {
        // `OUT_DIR` changes with every choice of features; beside it, all of them share one build.
        let profile_folder = out.ancestors().nth(3).unwrap_or(&out);
        let (mut cargo, built) = static_build(&profile_folder.join("proxy"))?;
        if !cargo.status()?.success() {
            return Err("the proxy did not build; cargo's errors are above".into());
        }
        fs::copy(built, &proxy)?;
    }
    println!("cargo::rustc-env=PURSER_PROXY={}", proxy.display());
    Ok(())
}

/// The command that builds the proxy under `folder`, and where it leaves the binary.
fn static_build(folder: &Path) -> Result<(Command, PathBuf), VarError> {
    let (target, profile) = (env::var("TARGET")?, env::var("PROFILE")?);
    let mut cargo = Command::new(env::var("CARGO")?);
    cargo
        .args(["build", "--locked", "--package", "purser-proxy", "--bin", "purser-proxy"])
        // Without a target the flags would reach proc-macros too, which cannot be static.
        .args(["--target", &target, "--target-dir"])
        .arg(folder)
        // The outer cargo holds the lock of any configured build folder.
        .env("CARGO_BUILD_BUILD_DIR", folder)
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static")
        .env_remove("RUSTC_WORKSPACE_WRAPPER");
    if env::var_os("CARGO_FEATURE_KUBERNETES").is_some() {
        cargo.args(["--features", "kubernetes"]);
    }
    if profile == "release" {
        cargo.arg("--release").env("CARGO_PROFILE_RELEASE_LTO", "fat");
    } else {
        cargo.env("CARGO_PROFILE_DEV_DEBUG", "false").env("CARGO_PROFILE_DEV_STRIP", "true");
    }
    Ok((cargo, folder.join(target).join(profile).join("purser-proxy")))
}
