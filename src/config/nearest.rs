//! Suggestions for a misspelt name.

/// The candidate that is most like `name`.
pub(crate) fn nearest<'a>(
    name: &str,
    candidates: impl IntoIterator<Item = &'a str>,
) -> Option<&'a str> {
    let name = name.to_lowercase();
    let likeness = |candidate: &str| {
        let candidate = candidate.to_lowercase();
        // Damerau-Levenshtein is good at typos, and Jaro-Winkler at longer and shorter forms of a
        // word.
        strsim::normalized_damerau_levenshtein(&name, &candidate)
            + strsim::jaro_winkler(&name, &candidate)
    };
    candidates.into_iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
}

/// Whether `name` looks like a typo of `meant`.
pub(super) fn is_typo(name: &str, meant: &str) -> bool {
    strsim::damerau_levenshtein(&name.to_lowercase(), &meant.to_lowercase())
        <= meant.len().div_ceil(4)
}

/// Names the nearest of `valid`, and all of them unless that one is clearly meant.
pub(super) fn suggest(name: &str, valid: &[&str]) -> Option<String> {
    let best = nearest(name, valid.iter().copied())?;
    Some(if is_typo(name, best) || valid.len() == 1 {
        format!("did you mean `{best}`?")
    } else {
        format!("the nearest is `{best}`; the choices are {}", valid.join(", "))
    })
}
