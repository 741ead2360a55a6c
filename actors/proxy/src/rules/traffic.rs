//! Decides when a program can be frozen or stopped without losing a token that it is refreshing.
//!
//! An OAuth issuer revokes the old token when the request arrives, so the new token exists only in
//! its reply until the program has saved it. The proxy cannot read encrypted requests. It therefore
//! treats every request as a possible refresh, and tracks each connection:
//!
//! ```text
//!          program sends                  server sends
//!   Idle ─────────────────► Unanswered ─────────────────► Answered ──► Idle
//!                               │                            ▲     (time to save is over,
//!                               └──► MaybeAnswered ──────────┘      or the token is saved)
//!                     (server sends what TLS or HTTP/2 sends unasked)
//! ```
//!
//! The program has *settled* when every connection is idle and none of its threads is running.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use purser_wire::payload::secret::SETTLE_TIME;

/// How long a program has to save a token after the last byte of a reply.
pub const SAVE_TIME: Duration = Duration::from_millis(500);

/// How long the rest of a reply is waited for, after bytes that may not have been all of it.
const REPLY_TIME: Duration = Duration::from_secs(5);

/// How long a running thread is waited for. It may be about to send a request or save a reply.
const RUNNING_TIME: Duration = Duration::from_secs(1);

/// A TLS 1.3 server sends session tickets, and an HTTP/2 server its settings, right after the
/// handshake. They are encrypted like a reply, and arrive together within this time and size.
const TICKETS_TIME: Duration = Duration::from_millis(50);
const TICKETS_SIZE: usize = 4 << 10;

/// The longest TLS record that holds only an alert, or HTTP/2 acknowledgements and window updates.
const CONTROL_SIZE: usize = 50;

pub type ConnectionId = u64;

/// What can be told about some bytes without decrypting them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Piece {
    Handshake,
    /// A client's handshake that offers HTTP/2.
    Http2Handshake,
    /// TLS records that are too short to hold a token.
    Control,
    /// The head of an HTTP response, without the body that it announces.
    Head,
    /// Anything else, with its length.
    Data(usize),
}

impl Piece {
    pub fn of(bytes: &[u8]) -> Self {
        if let [22, 3, ..] = bytes {
            // The list of protocols in a client's first message is not encrypted.
            let offers_http2 = bytes.windows(3).any(|it| it == b"\x02h2");
            return if offers_http2 { Self::Http2Handshake } else { Self::Handshake };
        }
        if bytes.starts_with(b"HTTP/1.") && announces_missing_body(bytes) {
            return Self::Head;
        }
        let mut rest = bytes;
        while let [20..=23, 3, _, 0, length, after @ ..] = rest
            && usize::from(*length) <= CONTROL_SIZE
            && let Some(next) = after.get(usize::from(*length)..)
        {
            rest = next;
        }
        if rest.is_empty() { Self::Control } else { Self::Data(bytes.len()) }
    }
}

fn announces_missing_body(response: &[u8]) -> bool {
    let end = response.windows(4).position(|it| it == b"\r\n\r\n").unwrap_or(response.len());
    let (head, body) = (response[..end].to_ascii_lowercase(), response.get(end + 4..));
    let is_empty = matches!(head.get(9..12), Some(b"204" | b"304"))
        || head.split(|byte| *byte == b'\n').any(|it| it.trim_ascii() == b"content-length: 0");
    !is_empty && body.is_none_or(<[u8]>::is_empty)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Check again soon.
    Wait,
    Settled,
    /// The time is up, and a new token may still be on its way.
    Unsettled,
}

/// What the program may send.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Gate {
    #[default]
    Open,
    /// Requests that have begun may finish. This lets a program that never pauses settle too.
    NoNewRequests,
    /// Another container may hold the token.
    Closed,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum State {
    #[default]
    Idle,
    Unanswered,
    MaybeAnswered(Instant),
    Answered(Instant),
    /// The server has closed its side, so no request on it can get a reply.
    Ended,
    /// A request was still unanswered when the token was collected. Nothing more may be sent.
    Cut,
}

#[derive(Clone, Copy, Debug, Default)]
enum Tickets {
    #[default]
    NotExpected,
    AfterHandshake,
    Next,
    Arriving {
        until: Instant,
        room: usize,
    },
}

impl Tickets {
    /// Whether these bytes from the server may be tickets.
    fn include(&mut self, length: usize, now: Instant) -> bool {
        let (until, room) = match *self {
            Self::NotExpected | Self::AfterHandshake => return false,
            Self::Next => (now + TICKETS_TIME, TICKETS_SIZE),
            Self::Arriving { until, room } => (until, room),
        };
        let room = room.checked_sub(length).filter(|_| now < until);
        *self = room.map_or(Self::NotExpected, |room| Self::Arriving { until, room });
        room.is_some()
    }
}

#[derive(Default)]
struct Connection {
    state: State,
    tickets: Tickets,
    /// For HTTP/2, which has several requests open at once: pieces sent minus replies received.
    open_requests: Option<isize>,
    /// When the server began to answer the latest request, unless a token has been saved since.
    reply_began: Option<Instant>,
}

/// The network traffic of a program that holds a rotating secret.
#[derive(Default)]
pub struct Traffic {
    gate: Gate,
    connections: BTreeMap<ConnectionId, Connection>,
    /// When the latest reply began, and when its latest bytes came.
    replied: Option<(Instant, Instant)>,
    has_unsaved_request: bool,
}

impl Traffic {
    /// The program dials, or looks a name up. `false` if that is refused.
    pub fn handle_opened(&mut self, id: ConnectionId) -> bool {
        let is_allowed = self.gate == Gate::Open;
        if is_allowed {
            self.connections.entry(id).or_default().state = State::Unanswered;
        }
        is_allowed
    }

    /// `false` if the piece must not be sent.
    pub fn handle_sent(&mut self, id: ConnectionId, piece: Piece) -> bool {
        let Some(Connection { state, tickets, open_requests, .. }) = self.connections.get_mut(&id)
        else {
            return false;
        };
        let is_new_request = piece != Piece::Control && *state != State::Unanswered;
        let is_refused = match self.gate {
            Gate::Open => false,
            Gate::NoNewRequests => is_new_request,
            Gate::Closed => true,
        };
        if is_refused || *state == State::Cut {
            return false;
        }
        *tickets = match (piece, *tickets) {
            (Piece::Handshake | Piece::Http2Handshake, _) => Tickets::AfterHandshake,
            (_, Tickets::AfterHandshake) => Tickets::Next,
            (_, unchanged) => unchanged,
        };
        *open_requests = match piece {
            // The next two pieces end the handshake and begin HTTP/2.
            Piece::Http2Handshake => Some(-2),
            Piece::Data(_) => open_requests.map(|count| count + 1),
            _ => *open_requests,
        };
        if piece != Piece::Control && *state != State::Ended {
            (*state, self.has_unsaved_request) = (State::Unanswered, true);
        }
        true
    }

    /// The dial has succeeded, or the server has sent this piece. `true` if the program is frozen,
    /// and the piece shows that it was frozen before its whole reply had arrived.
    pub fn handle_received(&mut self, id: ConnectionId, piece: Piece, now: Instant) -> bool {
        let Some(connection) = self.connections.get_mut(&id) else { return false };
        let Connection { state, tickets, open_requests, reply_began } = connection;
        if *state == State::Unanswered {
            *reply_began = Some(now);
        }
        let is_reply = match piece {
            Piece::Handshake | Piece::Http2Handshake | Piece::Control | Piece::Head => false,
            Piece::Data(length) => !tickets.include(length, now),
        };
        *open_requests =
            open_requests.map(|count| if is_reply && count > 0 { count - 1 } else { count });
        let is_last = open_requests.is_none_or(|count| count <= 0);
        match *state {
            State::Unanswered | State::MaybeAnswered(_) if is_reply && is_last => {
                (*state, self.replied) = (State::Answered(now), Some((now, now)));
            }
            State::Unanswered => *state = State::MaybeAnswered(now),
            State::MaybeAnswered(_) if is_reply => self.replied = Some((now, now)),
            // A stream that goes on for longer is not a token.
            State::Answered(began) if is_reply && now < began + REPLY_TIME => {
                self.replied = Some((self.replied.map_or(began, |(latest, _)| latest), now));
            }
            _ => {}
        }
        let is_late = is_reply && self.gate == Gate::Closed;
        is_late && reply_began.take().is_some_and(|began| now < began + SETTLE_TIME)
    }

    /// The server has closed its side, which completes whatever it has sent.
    pub fn handle_ended(&mut self, id: ConnectionId, now: Instant) {
        let Some(Connection { state, .. }) = self.connections.get_mut(&id) else { return };
        if matches!(state, State::Unanswered | State::MaybeAnswered(_)) {
            self.replied = Some((now, now));
        }
        if *state != State::Cut {
            *state = State::Ended;
        }
    }

    pub fn handle_closed(&mut self, id: ConnectionId, now: Instant) {
        self.handle_ended(id, now);
        self.connections.remove(&id);
    }

    /// The program has saved a new value of one of its `rotating` secrets. If that is its only one,
    /// the replies so far need no more time to be saved.
    pub fn handle_saved(&mut self, rotating: usize) {
        if rotating == 1 {
            self.connections.values_mut().for_each(|connection| connection.reply_began = None);
            self.forget_replies();
            self.has_unsaved_request = self.any(|state| state == State::Unanswered);
        }
    }

    /// The program has the token, and work to do.
    pub fn open_gate(&mut self) {
        self.gate = Gate::Open;
    }

    /// The token is about to be collected, so the program may send nothing more.
    pub fn close_gate(&mut self) {
        self.forget_replies();
        for Connection { state, .. } in self.connections.values_mut() {
            if *state == State::Unanswered {
                *state = State::Cut;
            }
        }
        (self.gate, self.has_unsaved_request) = (Gate::Closed, false);
    }

    /// Whether a request that the program made now would be sent.
    pub fn takes_requests(&self) -> bool {
        self.gate == Gate::Open
    }

    pub fn refuse_new_requests(&mut self) {
        if self.gate == Gate::Open {
            self.gate = Gate::NoNewRequests;
        }
    }

    /// Whether a piece that was accepted, and then waited for a checkpoint to be stored, must be
    /// dropped. The activity can end during that wait, and another container may then hold the token.
    pub fn is_cut_off(&self, id: ConnectionId) -> bool {
        let is_cut = self.connections.get(&id).is_some_and(|it| it.state == State::Cut);
        is_cut || self.gate == Gate::Closed
    }

    /// Whether closing the gate now may lose a new token, so that the values must be flagged.
    pub fn may_lose_token(&self, is_settled: bool, has_died: bool) -> bool {
        !is_settled || (has_died && self.has_unsaved_request)
    }

    /// Decides whether the program has settled. Its work ended at `since`, and it may take `limit`.
    pub fn judge(
        &mut self,
        (since, limit): (Instant, Duration),
        now: Instant,
        is_running: impl FnOnce() -> bool,
    ) -> Verdict {
        if now >= since + limit / 3 {
            self.refuse_new_requests();
        }
        let awaits_reply = self.any(|state| match state {
            State::Unanswered => true,
            State::MaybeAnswered(at) => now < at + REPLY_TIME,
            _ => false,
        });
        if now >= since + limit {
            let is_saving = self.replied.is_some_and(|(began, _)| now < began + SAVE_TIME);
            return if awaits_reply || is_saving { Verdict::Unsettled } else { Verdict::Settled };
        }
        let saved = self.replied.map_or(since, |(_, latest)| since.max(latest + SAVE_TIME));
        let must_wait = awaits_reply || now < saved || (now < saved + RUNNING_TIME && is_running());
        if must_wait { Verdict::Wait } else { Verdict::Settled }
    }

    fn any(&self, is: impl Fn(State) -> bool) -> bool {
        self.connections.values().any(|connection| is(connection.state))
    }

    fn forget_replies(&mut self) {
        self.replied = None;
        for Connection { state, open_requests, .. } in self.connections.values_mut() {
            if matches!(state, State::MaybeAnswered(_) | State::Answered(_)) {
                (*state, *open_requests) = (State::Idle, open_requests.and(Some(0)));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Piece::*;
    use super::Verdict::*;
    use super::*;

    const LIMIT: Duration = Duration::from_secs(15);

    /// A program whose work ended at 0 ms, with connection 1 open and idle.
    struct Program(Traffic, Instant);

    impl Program {
        fn new() -> Self {
            let mut program = Self(Traffic::default(), Instant::now());
            assert!(program.0.handle_opened(1));
            program.receives(Data(0), 0);
            program.0.handle_saved(1);
            program
        }

        fn at(&self, millis: u64) -> Instant {
            self.1 + Duration::from_millis(millis)
        }

        fn sends(&mut self, piece: Piece) {
            assert!(self.0.handle_sent(1, piece));
        }

        fn receives(&mut self, piece: Piece, millis: u64) {
            self.0.handle_received(1, piece, self.at(millis));
        }

        fn verdicts<const N: usize>(&mut self, millis: [u64; N]) -> [Verdict; N] {
            millis.map(|millis| self.0.judge((self.1, LIMIT), self.at(millis), || false))
        }

        fn requests_over_tls(&mut self, hello: Piece) {
            self.sends(hello);
            self.receives(Handshake, 0);
            self.receives(Data(3000), 0);
            self.sends(Data(300));
            self.receives(Data(255), 10);
            self.receives(Data(255), 11);
        }
    }

    #[test]
    fn a_request_is_waited_for_until_its_reply_has_had_time_to_be_saved() {
        let mut program = Program::new();
        assert_eq!(program.verdicts([0]), [Settled]);
        program.sends(Data(3));
        assert_eq!(program.verdicts([4000]), [Wait]);
        program.receives(Data(3), 4000);
        assert_eq!(program.verdicts([4499, 4500]), [Wait, Settled]);
    }

    #[test]
    fn a_save_ends_the_wait_for_a_reply_that_has_come_but_not_for_one_that_has_not() {
        let mut program = Program::new();
        program.sends(Data(100));
        program.0.handle_saved(1);
        assert!(program.verdicts([1]) == [Wait] && program.0.may_lose_token(true, true));
        program.receives(Data(100), 300);
        program.0.handle_saved(1);
        assert!(program.verdicts([301]) == [Settled] && !program.0.may_lose_token(true, true));
    }

    #[test]
    fn session_tickets_are_not_taken_for_the_reply() {
        let mut program = Program::new();
        program.requests_over_tls(Handshake);
        assert_eq!(program.verdicts([2000]), [Wait]);
        program.receives(Data(400), 2000);
        assert_eq!(program.verdicts([2499, 2500]), [Wait, Settled]);
    }

    #[test]
    fn a_reply_that_came_with_the_tickets_is_not_flagged() {
        let mut program = Program::new();
        program.requests_over_tls(Handshake);
        assert_eq!(program.verdicts([5009, 5010]), [Wait, Settled]);
    }

    #[test]
    fn one_reply_does_not_answer_two_http2_requests() {
        assert_eq!(Piece::of(b"\x16\x03\x01..\x02h2\x08http/1.1"), Http2Handshake);
        let mut program = Program::new();
        program.requests_over_tls(Http2Handshake);
        [Data(80), Data(200), Data(200)].into_iter().for_each(|piece| program.sends(piece));
        program.receives(Data(400), 100);
        assert_eq!(program.verdicts([2000]), [Wait]);
        program.receives(Data(400), 2000);
        assert_eq!(program.verdicts([2499, 2500]), [Wait, Settled]);
    }

    #[test]
    fn the_head_of_a_response_is_not_taken_for_all_of_it() {
        let piece = |response: &str| Piece::of(response.replace('\n', "\r\n").as_bytes());
        assert_eq!(piece("HTTP/1.1 200 OK\nContent-Length: 2\n\n"), Head);
        assert_eq!(piece("HTTP/1.0 200 OK\n"), Head);
        assert_eq!(piece("HTTP/1.1 200 OK\n\n{}"), Data(21));
        assert_eq!(piece("HTTP/1.1 200 OK\nContent-Length: 0\n\n"), Data(38));
        assert_eq!(piece("HTTP/1.1 204 OK\n\n"), Data(19));

        let mut program = Program::new();
        program.sends(Data(100));
        program.receives(Head, 10);
        assert_eq!(program.verdicts([3000]), [Wait]);
    }

    #[test]
    fn more_of_a_reply_for_a_frozen_program_is_reported_once() {
        let mut program = Program::new();
        program.sends(Data(100));
        program.receives(Data(200), 10);
        program.0.close_gate();
        let times = [2000, 2001].map(|millis| program.at(millis));
        assert_eq!(times.map(|now| program.0.handle_received(1, Data(200), now)), [true, false]);
    }

    #[test]
    fn acknowledgements_are_neither_requests_nor_replies() {
        let record = |length: u8| [&[23, 3, 3, 0, length][..], &vec![0; length.into()]].concat();
        assert_eq!(Piece::of(&[record(30), record(26), record(34)].concat()), Control);
        assert_eq!(Piece::of(&[record(30), record(90)].concat()), Data(130));
        assert_eq!(Piece::of(b"t1\n"), Data(3));

        let mut program = Program::new();
        program.sends(Control);
        assert_eq!(program.verdicts([0]), [Settled]);
        program.sends(Data(100));
        program.receives(Control, 10);
        assert_eq!(program.verdicts([3000]), [Wait]);
    }

    #[test]
    fn a_request_that_is_never_answered_is_flagged_at_the_limit_and_only_once() {
        let mut program = Program::new();
        program.sends(Data(100));
        assert_eq!(program.verdicts([14_999, 15_000]), [Wait, Unsettled]);
        program.0.close_gate();
        program.0.open_gate();
        assert_eq!(program.verdicts([0]), [Settled]);
        assert!(!program.0.handle_sent(1, Data(100)));
    }

    #[test]
    fn a_stream_that_never_pauses_is_waited_for_only_at_its_start() {
        let mut program = Program::new();
        program.sends(Data(100));
        let settled = (0..150).map(|tenths| tenths * 100).find(|&millis| {
            program.receives(Data(20), millis);
            program.verdicts([millis]) == [Settled]
        });
        assert_eq!(settled, Some(5400));
    }

    #[test]
    fn a_program_that_never_pauses_may_finish_its_request_and_begin_no_other() {
        let mut program = Program::new();
        program.sends(Data(100));
        assert_eq!(program.verdicts([5000]), [Wait]);
        program.sends(Data(100));
        program.receives(Data(100), 5100);
        assert!(!program.0.handle_sent(1, Data(100)) && !program.0.handle_opened(2));
        assert_eq!(program.verdicts([5600]), [Settled]);
    }

    #[test]
    fn a_running_thread_is_waited_for_briefly() {
        let mut program = Program::new();
        let times = [999, 1000].map(|millis| program.at(millis));
        let verdicts = times.map(|now| program.0.judge((program.1, LIMIT), now, || true));
        assert_eq!(verdicts, [Wait, Settled]);
    }

    #[test]
    fn a_request_that_waits_for_the_disk_is_dropped_if_the_turn_ends_meanwhile() {
        let mut program = Program::new();
        program.sends(Data(100));
        assert_eq!(program.verdicts([15_000]), [Unsettled]);
        assert!(!program.0.is_cut_off(1));
        program.0.close_gate();
        assert!(program.0.is_cut_off(1));
        program.0.open_gate();
        assert!(program.0.is_cut_off(1));
    }

    #[test]
    fn nothing_is_sent_through_a_closed_gate() {
        let mut program = Program::new();
        program.0.close_gate();
        assert!(!program.0.handle_sent(1, Control) && !program.0.handle_opened(2));
        program.0.open_gate();
        program.sends(Data(100));
    }
}
