//! Chooses which old lines to keep. Each actor, agent and tool gets an equal share of the space for
//! its latest lines, so a container that prints a lot evicts only its own.

use std::collections::HashMap;

use serde::Deserialize;

#[derive(PartialEq, Eq, Hash, Deserialize)]
struct Subject {
    actor: String,
    agent: Option<String>,
    tool: Option<String>,
}

/// At most `room` bytes of `lines`, in their order. What one subject does not use goes to the others.
pub(super) fn thin(lines: &[u8], mut room: usize) -> Vec<u8> {
    let lines: Vec<_> = lines.split_inclusive(|&byte| byte == b'\n').collect();
    let mut totals = HashMap::<Subject, usize>::new();
    // Rank each line by the size of its subject's lines from that line to the end.
    let ranked = lines.iter().enumerate().rev().filter_map(|(place, line)| {
        let total = totals.entry(serde_json::from_slice(line).ok()?).or_default();
        *total += line.len();
        Some((*total, place))
    });
    let mut ranked: Vec<_> = ranked.collect();
    ranked.sort_unstable();
    let kept = ranked.into_iter().map_while(|(_, place)| {
        room = room.checked_sub(lines[place].len())?;
        Some(place)
    });
    let mut kept: Vec<_> = kept.collect();
    kept.sort_unstable();
    kept.into_iter().map(|place| lines[place]).collect::<Vec<_>>().concat()
}
