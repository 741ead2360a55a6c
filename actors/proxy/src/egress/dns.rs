//! The part of DNS (RFC 1035) that a stub resolver needs to get an IPv4 address, or SRV and TXT
//! records.

use std::net::Ipv4Addr;

use bytes::Bytes;
use purser_wire::payload::egress::RecordKind;

pub(super) const MAX_DATAGRAM: usize = 512;

const HEADER_LEN: usize = 12;
const MAX_LABEL: usize = 63;
const MAX_NAME: usize = 255;

/// Type A, class IN.
const ADDRESS: [u8; 4] = [0, 1, 0, 1];
const TTL_SECONDS: u32 = 30;

/// A standard query with one question.
#[derive(Debug)]
pub(super) struct Query {
    /// The name, with no final dot. The provider validates it.
    pub(super) name: Vec<u8>,
    /// The header and the question, which a response repeats.
    start: Vec<u8>,
}

pub(super) enum Answer {
    Address(Ipv4Addr),
    /// A DNS message with only a response code and uncompressed answers.
    Records(Bytes),
    /// The name may exist, but has no record of this type.
    NoRecord,
    NoName,
}

impl Query {
    /// Whatever follows the question, such as EDNS options, is ignored.
    pub(super) fn parse(message: &[u8]) -> Option<Self> {
        let ([_, _, flags, _, 0, 1, ..], mut rest) = message.split_first_chunk::<HEADER_LEN>()?
        else {
            return None;
        };
        let mut labels = Vec::new();
        while let Some((&length @ 1.., tail)) = rest.split_first() {
            let (label, tail) = tail.split_at_checked(length.into())?;
            labels.push(label);
            rest = tail;
        }
        let name_end = message.len() - rest.len() + 1;
        let is_query = flags >> 3 == 0;
        // A longer label is a compression pointer, which is not valid in a message's first name.
        let is_plain = labels.iter().all(|it| it.len() <= MAX_LABEL && !it.contains(&b'.'));
        let start = message.get(..name_end + ADDRESS.len())?.to_vec();
        (is_query && is_plain && name_end - HEADER_LEN <= MAX_NAME)
            .then(|| Self { name: labels.join(&b'.'), start })
    }

    pub(super) fn wants_address(&self) -> bool {
        self.start.ends_with(&ADDRESS)
    }

    pub(super) fn record_kind(&self) -> Option<RecordKind> {
        match self.start[..] {
            [.., 0, 33, 0, 1] => Some(RecordKind::Srv),
            [.., 0, 16, 0, 1] => Some(RecordKind::Txt),
            _ => None,
        }
    }

    /// A response that would be longer than `limit` has no records, and is marked as truncated.
    pub(super) fn respond(self, answer: Answer, limit: usize) -> Vec<u8> {
        const NO_NAME: u8 = 3;
        const TRUNCATED: u8 = 2;
        let (code, count, records) = match answer {
            Answer::Address(ip) => {
                let name = [0xc0, HEADER_LEN as u8];
                let record =
                    [&name[..], &ADDRESS, &TTL_SECONDS.to_be_bytes(), &[0, 4], &ip.octets()];
                (0, [0, 1], record.concat())
            }
            Answer::Records(message) => match message.split_first_chunk::<HEADER_LEN>() {
                Some((header, records)) => {
                    (header[3] & 15, [header[6], header[7]], records.to_vec())
                }
                None => (NO_NAME, [0, 0], Vec::new()),
            },
            Answer::NoRecord => (0, [0, 0], Vec::new()),
            Answer::NoName => (NO_NAME, [0, 0], Vec::new()),
        };
        let mut response = self.start;
        // A response, with recursion desired as it was asked and recursion available.
        let header = [0x80 | (response[2] & 1), 0x80 | code, 0, 1, 0, 0, 0, 0, 0, 0];
        response[2..HEADER_LEN].copy_from_slice(&header);
        if response.len() + records.len() > limit {
            response[2] |= TRUNCATED;
        } else {
            response[6..8].copy_from_slice(&count);
            response.extend(records);
        }
        response
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::Index;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    const HEADER: &[u8] = b"id\x01\x20\0\x01\0\0\0\0\0\x01";

    fn parse(question: &[u8]) -> Option<Query> {
        Query::parse(&[HEADER, question].concat())
    }

    #[test]
    fn a_response_repeats_the_question_and_drops_the_options() {
        let query = parse(b"\x01A\x04test\0\0\x01\0\x01\0\0\x29\x04\xd0\0\0\0\0\0\0").unwrap();
        assert!(query.name == b"A.test" && query.wants_address());
        assert_eq!(
            query.respond(Answer::Address([1, 2, 3, 4].into()), MAX_DATAGRAM),
            b"id\x81\x80\0\x01\0\x01\0\0\0\0\x01A\x04test\0\0\x01\0\x01\
            \xc0\x0c\0\x01\0\x01\0\0\0\x1e\0\x04\x01\x02\x03\x04"
        );
    }

    #[test]
    fn a_question_that_is_cut_short_compressed_or_dotted_is_no_query() {
        for question in [&b"\x01a"[..], b"\x01a\0\0\x01", b"\xc0\x0c\0\x01\0\x01", b"\x01.\0AAAA"] {
            assert!(parse(question).is_none(), "{question:?}");
        }
    }

    fn labels() -> impl Strategy<Value = Vec<String>> {
        vec("[a-zA-Z0-9_-]{1,63}", 0..8)
    }

    fn question(labels: &[String], kind: u16) -> Vec<u8> {
        let name = labels.iter().flat_map(|it| [&[it.len() as u8], it.as_bytes()].concat());
        name.chain([0]).chain(kind.to_be_bytes()).chain([0, 1]).collect()
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(53), ..Config::with_cases(2000) })]

        #[test]
        fn a_question_is_read_if_it_is_whole_and_its_name_is_not_too_long(
            labels in labels(),
            kind in prop_oneof![Just(1), any::<u16>()],
            options in vec(any::<u8>(), 0..20),
            cut: Index,
        ) {
            let (name, question) = (labels.join("."), question(&labels, kind));
            let query = parse(&[&*question, &options].concat());
            let read = query.as_ref().map(|query| (&*query.name, query.wants_address()));
            prop_assert_eq!(read, (name.len() <= 253).then_some((name.as_bytes(), kind == 1)));
            prop_assert!(parse(&question[..cut.index(question.len())]).is_none());
        }

        #[test]
        fn a_damaged_query_is_dropped_or_gets_a_response_that_fits_a_datagram_and_is_no_query(
            labels in labels(),
            damage in vec(any::<(Index, u8)>(), 1..4),
        ) {
            let mut message = [HEADER, &question(&labels, 1)].concat();
            for (place, byte) in damage {
                *place.get_mut(&mut message) = byte;
            }
            if let Some(query) = Query::parse(&message) {
                let repeated = HEADER_LEN..query.start.len();
                let response = query.respond(Answer::Address(Ipv4Addr::BROADCAST), MAX_DATAGRAM);
                prop_assert_eq!(&response[..2], &message[..2]);
                prop_assert_eq!(&response[repeated.clone()], &message[repeated]);
                prop_assert!(response.len() <= 512 && Query::parse(&response).is_none());
            }
        }
    }
}
