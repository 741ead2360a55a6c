//! The proxy's state machine, which its binary shares with the simulation of all three parties.

pub mod rules;
