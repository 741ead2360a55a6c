//! The real proxy, as PID 1 of fresh namespaces, seen frame by frame from the provider's side.

#![cfg(test)]

mod agents;
mod confinement;
mod container;
mod output;
mod programs;
mod stock_secrets;
mod tools_begin;
