//! The names that a container has looked up. A connection carries only an address, so the provider
//! finds its name here, without trusting the proxy.

use std::collections::VecDeque;
use std::net::{IpAddr, Ipv4Addr};

use purser_wire::payload::egress::Lookup;

const MAX_NAMES: usize = 1024;
pub(super) const MAX_ADDRESSES: usize = 8;

/// A stand-in is a made-up address for a name. They come from this reserved block, which no host
/// uses.
const FIRST_STAND_IN: Ipv4Addr = Ipv4Addr::new(240, 0, 0, 1);

#[derive(Default)]
pub(super) struct Names {
    /// The latest first.
    records: VecDeque<Record>,
    stand_ins: u16,
    /// How many lookups have been recorded.
    count: usize,
    /// Whether each name must get its own address. An HTTP proxy is given the name to connect to,
    /// so an address must identify exactly one name.
    is_exclusive: bool,
}

struct Record {
    lookup: Lookup,
    shown: Ipv4Addr,
    addresses: Vec<IpAddr>,
}

impl Names {
    pub(super) fn new(is_exclusive: bool) -> Self {
        Self { is_exclusive, ..Self::default() }
    }

    /// Returns the address to show the container. It is a real one if possible, since
    /// programs that fetch URLs often check it.
    pub(super) fn record(&mut self, lookup: Lookup, mut addresses: Vec<IpAddr>) -> Ipv4Addr {
        addresses.sort_by_key(IpAddr::is_ipv6);
        addresses.truncate(MAX_ADDRESSES);
        let is_taken = |ip| {
            self.is_exclusive
                && self.records.iter().any(|old| old.shown == ip && old.lookup.name != lookup.name)
        };
        let real = addresses.iter().find_map(|ip| match ip {
            IpAddr::V4(ip) if !ip.is_loopback() && !is_taken(*ip) => Some(*ip),
            _ => None,
        });
        let shown = real.unwrap_or_else(|| self.stand_in(&lookup.name));
        self.records.retain(|old| old.lookup.name != lookup.name || old.shown != shown);
        self.records.push_front(Record { lookup, shown, addresses });
        self.records.truncate(MAX_NAMES);
        self.count += 1;
        shown
    }

    pub(super) fn count(&self) -> usize {
        self.count
    }

    /// The answer to the same lookup, if it is among those that were recorded after the first `count`.
    pub(super) fn answered_since(&self, count: usize, lookup: &Lookup) -> Option<Ipv4Addr> {
        let is_same =
            |it: &&Record| it.lookup.name == lookup.name && it.lookup.secret == lookup.secret;
        self.records.iter().take(self.count - count).find(is_same).map(|it| it.shown)
    }

    fn stand_in(&mut self, name: &str) -> Ipv4Addr {
        let earlier =
            self.records.iter().find(|old| old.lookup.name == name && is_stand_in(old.shown));
        earlier.map(|old| old.shown).unwrap_or_else(|| {
            self.stand_ins = self.stand_ins.wrapping_add(1);
            Ipv4Addr::from_bits(FIRST_STAND_IN.to_bits() + u32::from(self.stand_ins))
        })
    }

    /// Each name for which `shown` was the answer, with each of its addresses.
    pub(super) fn behind(&self, shown: IpAddr) -> impl Iterator<Item = (&str, IpAddr)> {
        let records = self.records.iter().filter(move |record| shown == record.shown);
        records.flat_map(|record| record.addresses.iter().map(|ip| (&*record.lookup.name, *ip)))
    }

    /// The name for which `shown` was the answer, if only the HTTP proxy can resolve it.
    pub(super) fn unresolved(&self, shown: IpAddr) -> Option<&str> {
        let record = self.records.iter().find(|record| shown == record.shown)?;
        record.addresses.is_empty().then_some(&*record.lookup.name)
    }

    /// The names for which `shown` was the answer, as the log shows them, the latest first.
    pub(super) fn labels(&self, shown: IpAddr) -> impl Iterator<Item = String> {
        self.records.iter().filter(move |record| shown == record.shown).map(|it| it.lookup.label())
    }
}

fn is_stand_in(ip: Ipv4Addr) -> bool {
    ip >= FIRST_STAND_IN
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ip(text: &str) -> IpAddr {
        text.parse().unwrap()
    }

    fn of(name: &str) -> Lookup {
        Lookup { name: name.into(), secret: None }
    }

    #[test]
    fn an_address_stands_for_every_name_that_gave_it_and_for_their_other_addresses() {
        let mut names = Names::default();
        let shown = names.record(of("a"), vec![ip("2003::1"), ip("11.0.0.1")]);
        assert_eq!(names.record(of("b"), vec![ip("11.0.0.1")]), ip("11.0.0.1"));
        let behind: Vec<_> = names.behind(shown.into()).collect();
        assert_eq!(behind, [("b", ip("11.0.0.1")), ("a", ip("11.0.0.1")), ("a", ip("2003::1"))]);
    }

    #[test]
    fn a_name_with_only_loopback_or_ipv6_addresses_keeps_a_stand_in_of_its_own() {
        let mut names = Names::default();
        let shown = names.record(of("a"), vec![ip("127.0.0.1")]);
        assert!(is_stand_in(shown));
        assert_ne!(names.record(of("b"), vec![ip("2003::1")]), shown);
        assert_eq!(names.record(of("a"), vec![ip("::1")]), shown);
        assert_eq!(names.behind(shown.into()).collect::<Vec<_>>(), [("a", ip("::1"))]);
    }

    #[test]
    fn behind_an_http_proxy_each_name_has_an_address_of_its_own() {
        let mut names = Names::new(true);
        let shown = ["a", "b", "a"].map(|name| names.record(of(name), vec![ip("11.0.0.1")]));
        assert!(shown[0] == ip("11.0.0.1") && is_stand_in(shown[1]) && shown[2] == shown[0]);
        let unknown = names.record(of("c"), Vec::new());
        assert_eq!([unknown, shown[1]].map(|it| names.unresolved(it.into())), [Some("c"), None]);
    }

    #[test]
    fn a_lookup_that_waited_shares_only_an_answer_that_came_meanwhile() {
        let mut names = Names::default();
        names.record(of("a"), vec![ip("11.0.0.1")]);
        let count = names.count();
        let shown = names.record(of("b"), vec![ip("11.0.0.2")]);
        assert_eq!(["a", "b"].map(|it| names.answered_since(count, &of(it))), [None, Some(shown)]);
    }

    #[test]
    fn the_oldest_lookups_are_forgotten() {
        let mut names = Names::default();
        for number in 0..=MAX_NAMES {
            names.record(of(&format!("n{number}")), vec![ip("11.0.0.1")]);
        }
        assert_eq!(names.behind(ip("11.0.0.1")).last().unwrap().0, "n1");
    }
}
