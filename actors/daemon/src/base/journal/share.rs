//! Which old lines are kept: each subject's latest, in equal shares, so that a chatty container
//! pushes out only its own.

use std::collections::HashMap;

use serde::Deserialize;

/// Whom a line is about.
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
    // Each line's place, after how many bytes its subject has from there on.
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
