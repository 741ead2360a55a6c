//! Purser as its users run it: the real binary, real containers, real MCP servers and clients.
//!
//! `tests/run` builds the fixtures. `hosts` is also run in a guest, on each kind of cgroup v2 host.
#![cfg(test)]

mod accounts;
mod adversaries;
mod agents;
mod bounds;
mod broker;
mod commands;
mod company_proxy;
#[path = "../conformance/daemon/mod.rs"]
mod conformance;
mod databases;
mod declared;
mod doctor;
mod endpoints;
mod errors;
mod everyday;
mod exec;
mod faults;
mod full_disk;
mod gateway;
mod harness;
mod home;
mod hostile;
mod hosts;
mod images;
mod jobs;
#[cfg(feature = "kubernetes")]
mod kubernetes;
mod limits;
mod locks;
mod login_folder;
mod logins;
mod logs;
mod monitoring;
mod mounts;
mod moving_in;
mod native;
mod network;
mod packages;
mod real_servers;
mod refreshes;
mod reload;
mod remote;
mod remote_servers;
mod rotation;
mod secrets;
mod services;
mod signing_in;
mod stored;
mod systemd;
mod threads;
mod tighten;
mod trust;
mod users;
mod vault;
mod volumes;
