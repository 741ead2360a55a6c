//! Readers of layers and archives.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use flate2::bufread::MultiGzDecoder;
use ruzstd::decoding::errors::{FrameDecoderError, ReadFrameHeaderError};
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};

pub(super) const BUFFER: usize = 128 << 10;

/// The most bytes of headers between two entries' contents. The `tar` crate keeps them in memory.
const MAX_HEADERS: u64 = 1 << 20;

/// Passes all that is read to a function, and fails if the function fails.
pub(super) struct Inspected<R, F>(pub(super) R, pub(super) F);

impl<R: Read, F: FnMut(&[u8]) -> io::Result<()>> Read for Inspected<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        self.1(&buffer[..count])?;
        Ok(count)
    }
}

/// Detected from the first bytes, since `docker save` records no media types.
pub(super) enum Compression {
    None,
    Gzip,
    Zstd,
}

impl Compression {
    fn of(source: &mut impl BufRead) -> io::Result<Self> {
        Ok(match source.fill_buf()? {
            [0x1f, 0x8b, ..] => Self::Gzip,
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Self::Zstd,
            _ => Self::None,
        })
    }

    pub(super) fn of_file(path: &Path) -> io::Result<Self> {
        Self::of(&mut BufReader::new(File::open(path)?))
    }
}

pub(super) fn decompressed<'a>(source: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut source = BufReader::with_capacity(BUFFER, source);
    Ok(match Compression::of(&mut source)? {
        Compression::None => Box::new(source),
        Compression::Gzip => Box::new(MultiGzDecoder::new(source)),
        Compression::Zstd => Box::new(ZstdFrames { source, frame: FrameDecoder::new() }),
    })
}

/// `ruzstd`'s own reader stops after one frame, and a `zstd:chunked` layer has one for each file.
struct ZstdFrames<R> {
    source: R,
    frame: FrameDecoder,
}

impl<R: BufRead> Read for ZstdFrames<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.frame.can_collect() == 0 {
            if !self.frame.is_finished() {
                let one_block = BlockDecodingStrategy::UptoBlocks(1);
                self.frame.decode_blocks(&mut self.source, one_block).map_err(io::Error::other)?;
            } else if self.source.fill_buf()?.is_empty() {
                return Ok(0);
            } else {
                match self.frame.reset(&mut self.source) {
                    Err(FrameDecoderError::ReadFrameHeaderError(
                        ReadFrameHeaderError::SkipFrame { length, .. },
                    )) => drain((&mut self.source).take(length.into()))?,
                    started => started.map_err(io::Error::other)?,
                }
            }
        }
        self.frame.read(buffer)
    }
}

/// Visits each entry of an untrusted tar stream, and reads the stream to its end.
pub(super) fn for_each_entry(
    source: impl Read,
    mut visit: impl FnMut(&mut tar::Entry<&mut dyn Read>) -> io::Result<()>,
) -> io::Result<()> {
    let allowance = Cell::new(MAX_HEADERS);
    let mut source = Inspected(source, |read: &[u8]| {
        let left = allowance.get().checked_sub(read.len() as u64);
        allowance.set(left.ok_or_else(|| io::Error::other("a header or trailer is over 1 MiB"))?);
        Ok(())
    });
    for entry in tar::Archive::new(&mut source as &mut dyn Read).entries()? {
        let mut entry = entry?;
        allowance.set(entry.size());
        visit(&mut entry).and_then(|()| drain(&mut entry)).map_err(|error| {
            let path = entry.path_bytes();
            let shown = String::from_utf8_lossy(&path[..path.len().min(256)]);
            io::Error::new(error.kind(), format!("{shown:?}: {error}"))
        })?;
        allowance.set(MAX_HEADERS);
    }
    drain(source)
}

fn drain(mut source: impl Read) -> io::Result<()> {
    io::copy(&mut source, &mut io::sink()).map(drop)
}
