//! Masks a value that a server sends back, as many do in an error.
//!
//! A mask is as long as what it covers, so `Content-Length` and the frames of WebSocket and gRPC stay
//! valid. This only catches accidents: a server could send a value in an unrecognized form.
//!
//! The end of a stream is held back while it could be the start of a value. A program can see that
//! delay, and can make many servers return a text of its choice. If only a true prefix of the value
//! were held back, the program could guess the value byte by byte. So the decision compares only the
//! value's [`lead`] exactly.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use hyper::HeaderMap;
use hyper::body::{Body, Frame, SizeHint};
use memchr::{memchr_iter, memmem};
use tokio::time::{Sleep, sleep};

/// A shorter text occurs in responses by chance, and masking it there would damage them.
const SHORTEST: usize = 8;

/// How long the end of a stream is held back if it matches a value for fewer than [`SHORTEST`]
/// bytes. That is nearly always chance, and the server may send no more until it gets a reply.
const PATIENCE: Duration = Duration::from_millis(100);

/// How long a longer match is held back.
const LONG_PATIENCE: Duration = Duration::from_secs(2);

/// Masks the pieces of one stream.
#[derive(Default)]
pub(super) struct Echoes {
    /// Each text with its mask, the longest first.
    masks: Vec<(Vec<u8>, Vec<u8>)>,
    /// The end of the stream so far, if it may be the start of a text.
    tail: Vec<u8>,
    /// How much of `tail` has been passed on.
    released: usize,
}

impl Echoes {
    /// Adds `text` to be masked. Its mask is `placeholder`, cut or repeated to the same length.
    pub(super) fn add(&mut self, text: &[u8], placeholder: &[u8]) {
        if text.len() >= SHORTEST && self.masks.iter().all(|(known, _)| known != text) {
            let mask = placeholder.iter().chain(b"x").copied().cycle().take(text.len()).collect();
            let place = self.masks.partition_point(|(known, _)| known.len() > text.len());
            self.masks.insert(place, (text.to_vec(), mask));
        }
    }

    /// Takes the stream's next piece, and returns what may be passed on.
    pub(super) fn push(&mut self, piece: Bytes) -> Bytes {
        let mut data =
            if self.tail.is_empty() { piece } else { [&self.tail, &*piece].concat().into() };
        if let Some(masked) = self.mask(&data) {
            data = masked.into();
        }
        let (mut tail, mut held) = (0, 0);
        for (text, mask) in &self.masks {
            let begun = begun(&data, text);
            tail = tail.max(begun);
            // What a value has in common with its placeholder, such as `sk-`, need not wait.
            let common = lead(text).iter().zip(mask).take_while(|(a, b)| a == b).count();
            held = held.max(begun.saturating_sub(common));
        }
        let (start, end) = (self.released, (data.len() - held).max(self.released));
        self.tail = data[data.len() - tail..].to_vec();
        self.released = tail - (data.len() - end);
        data.slice(start..end)
    }

    /// Returns what is held back. If it does turn out to begin a text, the rest is still masked.
    pub(super) fn release(&mut self) -> Bytes {
        let start = std::mem::replace(&mut self.released, self.tail.len());
        Bytes::copy_from_slice(&self.tail[start..])
    }

    pub(super) fn mask_headers(&self, headers: &mut HeaderMap) {
        for header in headers.values_mut() {
            if let Some(masked) = self.mask(header.as_bytes()) {
                *header = masked.try_into().unwrap_or_else(|_| 0.into());
            }
        }
    }

    fn held(&self) -> usize {
        self.tail.len() - self.released
    }

    /// `None` if there is nothing to mask.
    fn mask(&self, data: &[u8]) -> Option<Vec<u8>> {
        let mut masked: Option<Vec<u8>> = None;
        for (text, mask) in &self.masks {
            let places: Vec<_> =
                memmem::find_iter(masked.as_deref().unwrap_or(data), text).collect();
            for at in places {
                masked.get_or_insert_with(|| data.to_vec())[at..][..mask.len()]
                    .copy_from_slice(mask);
            }
        }
        masked
    }
}

/// The first bytes of `text`: too few to help anyone guess the rest.
fn lead(text: &[u8]) -> &[u8] {
    &text[..SHORTEST.min(text.len() / 4)]
}

/// The length of the longest suffix of `data` that could be the start of `text`. It must be shorter
/// than `text`, match its lead, and have only letters, digits and bytes that occur in `text`.
fn begun(data: &[u8], text: &[u8]) -> usize {
    let end = &data[data.len().saturating_sub(text.len() - 1)..];
    let mut starts = memchr_iter(text[0], end).map(|at| &end[at..]);
    let may_begin = |start: &&[u8]| {
        start.iter().zip(lead(text)).all(|(a, b)| a == b)
            && start.iter().all(|byte| byte.is_ascii_alphanumeric() || text.contains(byte))
    };
    starts.find(may_begin).map_or(0, <[u8]>::len)
}

/// A body whose data and trailers are masked as they pass.
pub(super) struct Masked<B> {
    /// `None` once its data has ended.
    body: Option<B>,
    echoes: Echoes,
    trailers: Option<HeaderMap>,
    patience: Option<Pin<Box<Sleep>>>,
}

impl<B> Masked<B> {
    pub(super) fn new(body: B, echoes: Echoes) -> Self {
        Self { body: Some(body), echoes, trailers: None, patience: None }
    }
}

impl<B: Body<Data = Bytes> + Unpin> Body for Masked<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        let this = self.get_mut();
        while let Some(body) = &mut this.body {
            let data = match Pin::new(body).poll_frame(cx)?.map(|it| it.map(Frame::into_data)) {
                Poll::Ready(Some(Ok(piece))) => this.echoes.push(piece),
                Poll::Ready(last) => {
                    this.trailers = last.and_then(|it| it.err()?.into_trailers().ok());
                    this.trailers.iter_mut().for_each(|it| this.echoes.mask_headers(it));
                    this.body = None;
                    this.echoes.release()
                }
                Poll::Pending if this.echoes.held() > 0 => {
                    let is_short = this.echoes.tail.len() < SHORTEST;
                    let time = if is_short { PATIENCE } else { LONG_PATIENCE };
                    let patience = this.patience.get_or_insert_with(|| Box::pin(sleep(time)));
                    ready!(patience.as_mut().poll(cx));
                    this.echoes.release()
                }
                Poll::Pending => return Poll::Pending,
            };
            this.patience = None;
            if !data.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(data))));
            }
        }
        Poll::Ready(this.trailers.take().map(|trailers| Ok(Frame::trailers(trailers))))
    }

    fn is_end_stream(&self) -> bool {
        self.body.as_ref().is_none_or(B::is_end_stream)
            && self.echoes.held() == 0
            && self.trailers.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        let rest = self.body.as_ref().map_or(Some(0), |body| body.size_hint().exact());
        let exact = |rest| SizeHint::with_exact(rest + self.echoes.held() as u64);
        rest.map_or_else(SizeHint::default, exact)
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use futures_util::{StreamExt, stream};
    use http_body_util::{BodyExt, StreamBody};
    use proptest::prelude::*;

    use super::*;

    fn masking(value: &str, placeholder: &str) -> Echoes {
        let mut echoes = Echoes::default();
        echoes.add(value.as_bytes(), placeholder.as_bytes());
        echoes
    }

    proptest! {
        #[test]
        fn a_stream_is_masked_alike_however_it_is_cut(
            value in "[ab]{8,10}",
            pieces in prop::collection::vec("[ab]{0,12}", 0..200),
        ) {
            let mask = "X".repeat(value.len());
            let mut echoes = masking(&value, &mask);
            let mut passed: Vec<_> = pieces.iter().map(|it| echoes.push(it.clone().into())).collect();
            passed.push(echoes.release());
            prop_assert_eq!(passed.concat(), pieces.concat().replace(&value, &mask).into_bytes());
        }
    }

    #[test]
    fn only_what_may_be_the_secret_part_of_a_value_is_held_back() {
        let mut echoes = masking("sk-realvalue", "sk-XXXXXXXXX");
        assert_eq!(echoes.push("data: 1\n\n".into()), "data: 1\n\n");
        assert_eq!(echoes.push("ask-".into()), "ask-");
        assert_eq!(echoes.push("real".into()), "");
        assert_eq!(echoes.push("value, sk-re".into()), "XXXXXXXXX, sk-");
        assert_eq!(echoes.push("st\n".into()), "rest\n");
    }

    #[test]
    fn a_right_guess_at_more_of_a_value_is_held_back_like_a_wrong_one() {
        for placeholder in ["sk-XXXXXXXXX", "sk-realXXXXX"] {
            let passed =
                |guess: &'static str| masking("sk-realvalue", placeholder).push(guess.into());
            assert_eq!([passed("sk-realv"), passed("sk-realw")], ["sk-", "sk-"]);
        }
    }

    #[test]
    fn a_value_of_another_length_than_its_placeholder_keeps_its_own() {
        assert_eq!(masking("12345678", "ABCDEFGHIJ").push("<12345678>".into()), "<ABCDEFGH>");
        assert_eq!(masking("12345678", "ABC").push("<12345678>".into()), "<ABCxABCx>");
    }

    #[actix_rt::test]
    async fn a_message_that_ends_like_a_value_by_chance_arrives_though_no_more_follows() {
        let message = stream::iter([Ok::<_, Infallible>(Frame::data(Bytes::from("hour")))]);
        let open = StreamBody::new(message.chain(stream::pending()));
        let passed = Masked::new(open, masking("realvalue", "XXXXXXXXX")).into_data_stream();
        assert_eq!(passed.take(2).map(Result::unwrap).collect::<Vec<_>>().await, ["hou", "r"]);
    }
}
