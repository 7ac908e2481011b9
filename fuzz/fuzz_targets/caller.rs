//! What a caller sends before it has authenticated: a PROXY header, a server name and a request's head.

#![no_main]

use edgegate::internals::{Address, FirstHead, LongQuery, ProxyHeader};
use futures::FutureExt;
use tokio::io::AsyncReadExt;

const PROXY_SIGNATURE: &[u8] = b"\r\n\r\n\0\r\nQUIT\n";
const PROXY_COMMAND: u8 = 0x21;
/// More than hyper is given of a request line.
static PADDING: [u8; 33 << 10] = [b'x'; 33 << 10];

/// The query that was taken out, if the head was read at all. No byte may be lost or changed on the way.
fn read_head(wire: &[u8], split: usize, limit: usize) -> Option<Option<LongQuery>> {
    let (first, second) = wire.split_at(split.min(wire.len()));
    let head = FirstHead::read(first.chain(second), limit).now_or_never().expect("a slice never waits");
    let Ok(FirstHead::Read { bytes, query }) = head else { return None };
    match (&query, str::from_utf8(wire)) {
        (None, _) => assert!(wire.starts_with(&bytes)),
        (Some(LongQuery(query)), Ok(text)) => {
            let (before, after) = bytes.split_at(text.find('?').expect("a query follows its mark"));
            assert!(!query.contains('\n') && wire.starts_with(&[before, b"?", query.as_bytes(), after].concat()));
        }
        (Some(_), Err(_)) => {}
    }
    Some(query)
}

libfuzzer_sys::fuzz_target!(|input: (u16, u16, Option<u8>, &[u8])| {
    let (split, limit, padded_at, sent) = input;
    ProxyHeader::parse(&[PROXY_SIGNATURE, sent].concat()).ok();
    // The addresses are read only behind a length that fits, which the fuzzer seldom guesses.
    if let [family, rest @ ..] = sent
        && let Ok(length) = u16::try_from(rest.len())
    {
        let header = [PROXY_SIGNATURE, &[PROXY_COMMAND, *family], &length.to_be_bytes(), rest].concat();
        let destination = ProxyHeader::parse(&header).ok().and_then(|header| Some(header.addresses?.1));
        assert!(destination.is_none_or(|address| address.ip() == address.ip().to_canonical()));
    }

    if let Some(address) = str::from_utf8(sent).ok().and_then(|text| text.parse::<Address>().ok()) {
        assert!(address.to_string().bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-.:".contains(&byte)));
    }

    let (before, after) = sent.split_at(usize::from(padded_at.unwrap_or(0)).min(sent.len()));
    let wire = [before, if padded_at.is_some() { &PADDING } else { &[] }, after].concat();
    assert_eq!(read_head(&wire, 0, limit.into()), read_head(&wire, split.into(), limit.into()));
});
