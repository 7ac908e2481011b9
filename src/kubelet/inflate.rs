//! Metrics cross the edge's link compressed, and are inflated here for a caller that did not ask for that.

use std::io::Write;

use anyhow::Context;
use bytes::{Buf, Bytes};
use flate2::write::GzDecoder;
use futures::future::BoxFuture;
use http::HeaderMap;
use http::header::ACCEPT_ENCODING;

use crate::exchange::{ReadError, Source};

/// A node with hundreds of pods has some megabytes of metrics.
const MAX_INFLATED: usize = 256 << 20;

pub(super) fn accepts_gzip(headers: &HeaderMap) -> bool {
    let offers = headers.get_all(ACCEPT_ENCODING).iter().filter_map(|value| value.to_str().ok());
    offers.flat_map(|list| list.split(',')).any(|offer| {
        let (coding, weight) = offer.split_once(';').unwrap_or((offer, ""));
        let is_refused = weight.trim().strip_prefix("q=").and_then(|weight| weight.parse().ok()) == Some(0.0);
        coding.trim() == "gzip" && !is_refused
    })
}

pub(super) struct Inflated<S> {
    source: S,
    compressed: Bytes,
    decoder: GzDecoder<Vec<u8>>,
    is_finished: bool,
    room: usize,
}

impl<S: Source> Inflated<S> {
    pub(super) fn new(source: S) -> Self {
        let decoder = GzDecoder::new(Vec::new());
        Self { source, compressed: Bytes::new(), decoder, is_finished: false, room: MAX_INFLATED }
    }

    /// Each step of the decoder gives some tens of KiB at most, however far its input would expand.
    async fn next(&mut self) -> Result<Option<Bytes>, ReadError> {
        const MALFORMED: &str = "the node's gzip is malformed or incomplete";
        while !self.is_finished && self.decoder.get_ref().is_empty() {
            if !self.compressed.is_empty() {
                let taken = self.decoder.write(&self.compressed).ok().filter(|taken| *taken > 0).context(MALFORMED)?;
                self.compressed.advance(taken);
            } else if let Some(bytes) = self.source.next_bytes().await? {
                self.compressed = bytes;
            } else {
                self.decoder.try_finish().context(MALFORMED)?;
                self.is_finished = true;
            }
        }
        let plain = std::mem::take(self.decoder.get_mut());
        self.room = (self.room.checked_sub(plain.len()))
            .with_context(|| format!("the node's metrics inflate to more than {} MiB", MAX_INFLATED >> 20))?;
        Ok((!plain.is_empty()).then(|| plain.into()))
    }
}

impl<S: Source> Source for Inflated<S> {
    fn next_bytes(&mut self) -> BoxFuture<'_, Result<Option<Bytes>, ReadError>> {
        Box::pin(self.next())
    }
}

#[cfg(test)]
mod tests {
    use flate2::Compression;
    use flate2::write::GzEncoder;

    use super::*;

    struct Pieces(std::vec::IntoIter<Bytes>);

    impl Source for Pieces {
        fn next_bytes(&mut self) -> BoxFuture<'_, Result<Option<Bytes>, ReadError>> {
            Box::pin(async { Ok(self.0.next()) })
        }
    }

    fn gzip(plain: &[u8]) -> Vec<u8> {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
        encoder.write_all(plain).unwrap();
        encoder.finish().unwrap()
    }

    async fn inflate(compressed: &[u8], piece: usize, room: usize) -> anyhow::Result<Vec<u8>> {
        let pieces: Vec<_> = compressed.chunks(piece).map(Bytes::copy_from_slice).collect();
        let mut inflated = Inflated { room, ..Inflated::new(Pieces(pieces.into_iter())) };
        let mut plain = Vec::new();
        while let Some(bytes) = inflated.next().await? {
            assert!(bytes.len() <= 128 << 10);
            plain.extend_from_slice(&bytes);
        }
        Ok(plain)
    }

    #[tokio::test]
    async fn any_split_inflates_whole_in_small_pieces_and_up_to_a_bound() {
        let plain = b"up 1\n".repeat(200_000);
        for piece in [1, 256, usize::MAX] {
            assert!(inflate(&gzip(&plain), piece, plain.len()).await.unwrap() == plain);
        }
        let error = inflate(&gzip(&plain), 256, plain.len() - 1).await.unwrap_err();
        assert!(error.to_string().contains("inflate to more than"));
    }

    #[tokio::test]
    async fn a_cut_or_padded_body_never_looks_complete() {
        let whole = gzip(b"up 1\n");
        for length in 0..whole.len() {
            assert!(inflate(&whole[..length], 7, MAX_INFLATED).await.is_err(), "{length}");
        }
        assert!(inflate(&[&whole[..], b"more"].concat(), 7, MAX_INFLATED).await.is_err());
    }

    #[test]
    fn only_an_offer_with_some_weight_counts() {
        for (offer, expected) in
            [("gzip", true), ("zstd, gzip;q=0.5", true), ("gzip; q=0.0", false), ("identity", false), ("", false)]
        {
            let headers = HeaderMap::from_iter([(ACCEPT_ENCODING, offer.parse().unwrap())]);
            assert_eq!(accepts_gzip(&headers), expected, "{offer}");
        }
    }
}
