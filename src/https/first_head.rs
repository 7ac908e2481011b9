//! The first request's head on an HTTP/1.1 connection, read before hyper sees it.
//!
//! A command's arguments travel in the query. A kubelet takes a megabyte of them, and hyper
//! refuses a target over 64 KiB with an empty answer. Every exec has a connection of its own.
//!
//! On HTTP/2, and after a connection's first request, a path and its query are limited to 65,534 bytes.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};

/// Well under what `http::Uri` can hold.
const LONGEST_LINE: usize = 32 << 10;

/// A query that is too long for hyper. It is taken out of the request line and carried separately.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LongQuery(pub Arc<str>);

/// What came of reading a connection's first head.
#[derive(Debug, PartialEq, Eq)]
pub enum FirstHead {
    /// `bytes` are all that was read, less the long query.
    Read {
        bytes: Bytes,
        query: Option<LongQuery>,
    },
    TooLong,
}

impl FirstHead {
    /// Reads a head of at most `limit` bytes.
    pub async fn read(socket: impl AsyncRead + Unpin, limit: usize) -> io::Result<Self> {
        let mut lines = BufReader::new(socket).take(limit as u64);
        let mut head = Vec::new();
        while !(head.ends_with(b"\n\r\n") || head.ends_with(b"\n\n")) {
            if lines.read_until(b'\n', &mut head).await? == 0 {
                return if lines.limit() == 0 { Ok(Self::TooLong) } else { Err(io::ErrorKind::UnexpectedEof.into()) };
            }
            // What is no request at all gets hyper's refusal at once.
            if httparse::Request::new(&mut [])
                .parse(head.get(..64).unwrap_or(&head))
                .is_err_and(|error| error != httparse::Error::TooManyHeaders)
            {
                break;
            }
        }
        let query = take_long_query(&mut head);
        head.extend_from_slice(lines.get_ref().buffer());
        Ok(Self::Read { bytes: head.into(), query })
    }
}

fn take_long_query(head: &mut Vec<u8>) -> Option<LongQuery> {
    let line = head.split(|byte| *byte == b'\n').next().filter(|line| line.len() > LONGEST_LINE)?;
    let mark = line.iter().position(|byte| *byte == b'?')?;
    let end = line.iter().rposition(|byte| *byte == b' ')?;
    let query = String::from_utf8_lossy(line.get(mark + 1..end)?).into();
    head.drain(mark..end);
    Some(LongQuery(query))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn read(wire: &[u8], limit: usize) -> io::Result<FirstHead> {
        futures::FutureExt::now_or_never(FirstHead::read(wire, limit)).unwrap()
    }

    #[test]
    fn only_a_long_query_is_taken_out_and_only_a_head_past_the_limit_is_refused() {
        let wire = |query: &str| format!("POST /exec{query} HTTP/1.1\r\nHost: a?b c\r\n\r\nframes");
        let long = "x".repeat(70_000);
        let read_as = |bytes: String, query: Option<&str>| FirstHead::Read {
            bytes: bytes.into(),
            query: query.map(|it| LongQuery(it.into())),
        };
        assert_eq!(read(wire("?a=b").as_bytes(), 100).unwrap(), read_as(wire("?a=b"), None));
        let whole = wire(&format!("?{long}"));
        let size = whole.len() - "frames".len();
        assert_eq!(read(whole.as_bytes(), size).unwrap(), read_as(wire(""), Some(&long)));
        assert_eq!(read(whole.as_bytes(), size - 1).unwrap(), FirstHead::TooLong);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn short_input_is_passed_on_unchanged(wire in "(GET |/|\\?| |HTTP/1.1|\r|\n|a: b|\u{0}){0,24}") {
            if let Ok(FirstHead::Read { bytes, query }) = read(wire.as_bytes(), 1024) {
                prop_assert_eq!((&bytes[..], query), (wire.as_bytes(), None));
            }
        }
    }
}
