//! An HTTP/1.1 response from the edge, read from the raw bytes of a stream.
//!
//! httparse reads the heads and the chunk sizes. hyper's client does not fit, because it must write the request itself,
//! and here the edge does that, from a description.

use bytes::{Buf, Bytes, BytesMut};
use http::header::{CONTENT_LENGTH, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};

use self::BadAnswer::Malformed;

const MAX_HEAD: usize = 64 << 10;
const MAX_HEADERS: usize = 128;
const MAX_CHUNK_LINE: usize = 4096;

/// Why an edge's answer cannot be read.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadAnswer {
    #[error("the answer has a malformed {0}")]
    Malformed(&'static str),
    #[error("the answer's head is longer than 64 KiB, or has more than {MAX_HEADERS} headers")]
    HeadTooLong,
}

/// The status and the headers of an answer.
#[derive(Debug)]
pub struct Head {
    pub status: StatusCode,
    pub headers: HeaderMap,
}

impl Head {
    /// Takes the head off `input`, once it is all there.
    pub fn parse(input: &mut BytesMut) -> Result<Option<Self>, BadAnswer> {
        let mut fields = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut response = httparse::Response::new(&mut fields);
        let window = input.get(..MAX_HEAD).unwrap_or(input);
        let size = match response.parse(window) {
            Ok(httparse::Status::Complete(size)) => size,
            Ok(httparse::Status::Partial) if window.len() < MAX_HEAD => return Ok(None),
            Ok(httparse::Status::Partial) | Err(httparse::Error::TooManyHeaders) => return Err(BadAnswer::HeadTooLong),
            Err(_) => return Err(Malformed("head")),
        };
        let status = response.code.and_then(|code| StatusCode::from_u16(code).ok());
        let status = status.filter(|status| !status.is_informational() || *status == StatusCode::SWITCHING_PROTOCOLS);
        let headers = (response.headers.iter())
            .map(|field| Some((HeaderName::try_from(field.name).ok()?, HeaderValue::from_bytes(field.value).ok()?)))
            .collect::<Option<_>>();
        input.advance(size);
        Ok(Some(Self { status: status.ok_or(Malformed("status"))?, headers: headers.ok_or(Malformed("header"))? }))
    }
}

/// How much of the body is still to come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BodyDecoder {
    Length(u64),
    UntilEnd,
    ChunkLine,
    Chunk(u64),
    ChunkEnd,
    Done,
}

impl BodyDecoder {
    /// Returns the decoder for the body that follows `head`.
    pub fn of(head: &Head) -> Result<Self, BadAnswer> {
        if matches!(head.status, StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED) {
            return Ok(Self::Done);
        }
        match (head.headers.get(TRANSFER_ENCODING), head.headers.get(CONTENT_LENGTH)) {
            (Some(coding), _) if coding.as_bytes().eq_ignore_ascii_case(b"chunked") => Ok(Self::ChunkLine),
            (Some(_), _) => Err(Malformed("Transfer-Encoding")),
            (None, Some(length)) => match length.to_str().ok().and_then(|length| length.parse::<i64>().ok()) {
                Some(0) => Ok(Self::Done),
                Some(length @ 1..) => Ok(Self::Length(length.unsigned_abs())),
                _ => Err(Malformed("Content-Length")),
            },
            (None, None) => Ok(Self::UntilEnd),
        }
    }

    /// Takes all it can off `input`. Logs come a line a chunk, and leave as one piece.
    pub fn decode(&mut self, input: &mut BytesMut) -> Result<Bytes, BadAnswer> {
        let mut body = Vec::with_capacity(input.len());
        while !input.is_empty() {
            *self = match *self {
                Self::UntilEnd => return Ok(input.split().freeze()),
                Self::Length(left) => {
                    Some(transfer(input, &mut body, left)).filter(|left| *left > 0).map_or(Self::Done, Self::Length)
                }
                Self::Chunk(left) => {
                    Some(transfer(input, &mut body, left)).filter(|left| *left > 0).map_or(Self::ChunkEnd, Self::Chunk)
                }
                Self::ChunkLine => {
                    let window = input.get(..MAX_CHUNK_LINE).unwrap_or(input);
                    match httparse::parse_chunk_size(window) {
                        Ok(httparse::Status::Complete((line, size)))
                            if window.first().is_some_and(u8::is_ascii_hexdigit) =>
                        {
                            input.advance(line);
                            if size == 0 { Self::Done } else { Self::Chunk(size) }
                        }
                        Ok(httparse::Status::Partial) if window.len() < MAX_CHUNK_LINE => break,
                        _ => return Err(Malformed("chunk")),
                    }
                }
                Self::ChunkEnd => match input.try_get_u16().map(u16::to_be_bytes) {
                    Ok([b'\r', b'\n']) => Self::ChunkLine,
                    Ok(_) => return Err(Malformed("chunk")),
                    Err(_) => break,
                },
                Self::Done => {
                    input.clear();
                    break;
                }
            };
        }
        Ok(body.into())
    }
}

/// Moves up to `most` bytes, and returns how many are still missing.
fn transfer(input: &mut BytesMut, body: &mut Vec<u8>, most: u64) -> u64 {
    let available = usize::try_from(most).ok().and_then(|most| input.get(..most)).unwrap_or(input);
    let size = available.len();
    body.extend_from_slice(available);
    input.advance(size);
    most - size as u64
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{cuts, seeded, split};

    /// The body, and whether it is complete.
    fn read(pieces: Vec<&[u8]>) -> Result<(Vec<u8>, bool), BadAnswer> {
        let mut input = BytesMut::new();
        let mut decoder = None;
        let mut body = Vec::new();
        for piece in pieces {
            input.extend_from_slice(piece);
            if decoder.is_none() {
                decoder = Head::parse(&mut input)?.as_ref().map(BodyDecoder::of).transpose()?;
            }
            if let Some(decoder) = &mut decoder {
                body.extend(decoder.decode(&mut input)?);
            }
        }
        Ok((body, decoder == Some(BodyDecoder::Done)))
    }

    #[test]
    fn malformed_answers_are_errors() {
        let chunked = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n";
        for answer in [
            "SSH-2.0\r\n\r\n".into(),
            "HTTP/1.1 100 Continue\r\n\r\n".into(),
            "HTTP/1.1 200 OK\r\nContent-Length: 18446744073709551615\r\n\r\n".into(),
            format!("{chunked}1\r\nabc"),
            format!("{chunked}\r\n"),
            format!("{chunked}1;{}", "x".repeat(MAX_CHUNK_LINE)),
        ] {
            assert!(matches!(read(vec![answer.as_bytes()]), Err(Malformed(_))), "{answer:.80}");
        }
    }

    #[test]
    fn an_oversized_head_is_called_that() {
        for fields in [format!("X: {}", "x".repeat(MAX_HEAD)), "X: x\r\n".repeat(MAX_HEADERS + 1)] {
            assert_eq!(read(vec![format!("HTTP/1.1 200 OK\r\n{fields}").as_bytes()]), Err(BadAnswer::HeadTooLong));
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_body_survives_any_split_and_a_prefix_is_never_complete(chunks in vec(vec(any::<u8>(), 1..300), 1..8), chunked: bool, cuts in cuts()) {
            let body = chunks.concat();
            let wire = match chunked {
                true => {
                    let framed = chunks.iter().flat_map(|chunk| [format!("{:x}\r\n", chunk.len()).as_bytes(), chunk, b"\r\n"].concat());
                    [b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n", &framed.collect::<Vec<_>>()[..], b"0\r\n"].concat()
                }
                false => [format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", body.len()).as_bytes(), &body].concat(),
            };
            prop_assert_eq!(read(split(&wire, &cuts)), Ok((body, true)));
            for cut in cuts {
                prop_assert!(!read(vec![&wire[..cut.index(wire.len())]]).unwrap().1);
            }
        }
    }
}
