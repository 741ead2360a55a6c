//! Connections to the hosts of brokered secrets. The provider does not make them. It hands each to
//! the daemon, as two channels of the run, and never has the secrets' values.

use std::cell::RefCell;
use std::net::{IpAddr, Ipv4Addr};
use std::ops::Range;

use indexmap::IndexMap;
use purser_wire::payload::broker::Handover;
use purser_wire::payload::egress::{Host, Lookup};
use purser_wire::payload::json;
use purser_wire::tags::{Channel, Tags};
use purser_wire::{Dialer, Duplex, Incoming, Scope};

/// A brokered name gets an address of its own from this reserved block. Its real address may be
/// shared with other names, whose connections must pass untouched.
const FIRST_ADDRESS: Ipv4Addr = Ipv4Addr::new(241, 0, 0, 1);

/// Under a wildcard, a container can look up any number of names.
const MAX_NAMES: usize = 4096;

pub(crate) struct Broker {
    hosts: Vec<Host>,
    run: Scope,
    tags: Tags,
    /// The brokered names that were looked up, in the order of their addresses, each with the part
    /// that a log must not show.
    names: RefCell<IndexMap<String, Option<Range<usize>>>>,
    dialer: Dialer,
}

impl Broker {
    /// An entry of `hosts` that does not parse is left out, so its host gets only placeholders.
    pub(crate) fn new(hosts: &[String], run: Scope, tags: Tags) -> Self {
        Self {
            hosts: hosts.iter().filter_map(|host| host.parse().ok()).collect(),
            run,
            tags,
            names: RefCell::default(),
            dialer: Dialer::default(),
        }
    }

    /// The address to show the container, if `name` is brokered on any port.
    pub(super) fn look_up(&self, Lookup { name, secret }: &Lookup) -> Option<Ipv4Addr> {
        self.hosts.iter().find(|host| host.port.is_some_and(|port| host.covers(name, port)))?;
        let mut names = self.names.borrow_mut();
        if names.len() < MAX_NAMES {
            names.insert(name.clone(), secret.clone());
        }
        Some(Ipv4Addr::from_bits(FIRST_ADDRESS.to_bits() + names.get_index_of(name)? as u32))
    }

    /// The lookup that [`Self::look_up`] answered with `address`.
    pub(super) fn behind(&self, address: IpAddr) -> Option<Lookup> {
        let IpAddr::V4(address) = address.to_canonical() else { return None };
        let place = address.to_bits().checked_sub(FIRST_ADDRESS.to_bits())?;
        let names = self.names.borrow();
        let (name, secret) = names.get_index(place as usize)?;
        Some(Lookup { name: name.clone(), secret: secret.clone() })
    }

    pub(super) fn takes(&self, host: &str, port: u16) -> bool {
        self.hosts.iter().any(|listed| listed.covers(host, port))
    }

    /// Opens a connection to the daemon. `None` if the daemon declines it.
    pub(super) async fn connect(&self, host: String, port: u16) -> Option<Duplex> {
        let request = |id| self.tags.request(Channel::Broker, &json(&Handover { id, host, port }));
        self.dialer.connect(&self.run, request).await
    }

    /// The daemon opened its half.
    pub(crate) fn join(&self, half: Incoming) {
        self.dialer.join(&half.request[1..], half.responder);
    }
}
