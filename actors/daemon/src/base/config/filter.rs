//! Which of a server's tools its agents get.

/// A tool's `allow` and `deny` lists, of patterns in which `*` stands for any text.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NameFilter {
    /// `None` allows all.
    pub allow: Option<Vec<String>>,
    /// A name that matches is denied, even if `allow` matches it too.
    pub deny: Vec<String>,
}

impl NameFilter {
    pub(crate) fn is_open(&self) -> bool {
        self.allow.is_none() && self.deny.is_empty()
    }

    pub(crate) fn admits(&self, name: &str) -> bool {
        let any = |patterns: &[String]| patterns.iter().any(|it| fits(it.split('*'), name));
        self.allow.as_deref().is_none_or(any) && !any(&self.deny)
    }

    /// The patterns that match none of these names, and so may be misspelt.
    pub(crate) fn unmatched(&self, names: &[&str]) -> impl Iterator<Item = &String> {
        let patterns = self.allow.iter().flatten().chain(&self.deny);
        patterns.filter(|pattern| !names.iter().any(|name| fits(pattern.split('*'), name)))
    }
}

/// Whether `text` consists of these literals in order, with any text between them.
pub(crate) fn fits<'a>(mut literals: impl DoubleEndedIterator<Item = &'a str>, text: &str) -> bool {
    let Some(rest) = text.strip_prefix(literals.next().unwrap_or_default()) else { return false };
    let Some(last) = literals.next_back() else { return rest.is_empty() };
    let Some(middle) = rest.strip_suffix(last) else { return false };
    literals.try_fold(middle, |rest, literal| Some(rest.split_once(literal)?.1)).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_stands_for_any_text_and_nothing_else_is_special() {
        let fits = |pattern: &str, text| fits(pattern.split('*'), text);
        for (pattern, text) in [("*", ""), ("get_*", "get_"), ("*a*a*", "banana"), ("a.?", "a.?")] {
            assert!(fits(pattern, text), "{pattern} {text}");
        }
        for (pattern, text) in [("get", "get_x"), ("a*a", "a"), ("*b*b*", "ab"), ("a.", "ab")] {
            assert!(!fits(pattern, text), "{pattern} {text}");
        }
    }

    #[test]
    fn deny_overrules_allow_and_an_empty_allow_list_allows_nothing() {
        let filter = NameFilter { allow: Some(vec!["get_*".into()]), deny: vec!["*_key".into()] };
        assert_eq!(["get_x", "get_key", "put"].map(|it| filter.admits(it)), [true, false, false]);
        assert!(!NameFilter { allow: Some(vec![]), deny: vec![] }.admits("get_x"));
    }
}
