//! An edge's answer, and the response that the caller gets for it.

use bytes::{Bytes, BytesMut};
use http::header::CONTENT_LENGTH;
use http::{HeaderMap, Response, StatusCode};
use hyper_util::rt::TokioIo;

use super::body::finished;
use super::upgrade::carry;
use super::{EdgeBody, LogText, Source, Upgraded};
use crate::https::{Body, RequestAudit, Switch, whole};
use crate::wire::http::{BodyDecoder, Head};

/// The head of an edge's answer, and the rest that is still on its way.
pub(crate) struct Answer {
    pub status: StatusCode,
    /// Those that go to the caller.
    pub headers: HeaderMap,
    pub rest: Rest,
}

/// What follows the head of an answer.
pub(crate) enum Rest {
    Upgraded(Box<Upgraded>),
    /// The API server wants the length of a refused upgrade's body up front.
    RefusedUpgrade(Bytes),
    /// With a `LogText` if a cut has to be told in the body.
    Streamed(EdgeBody, Option<LogText>),
}

impl Answer {
    /// Makes the answer to a request with this `method` that is no upgrade. `input` is what arrived behind the head.
    pub(crate) fn plain(
        method: &str,
        head: &Head,
        mut headers: HeaderMap,
        source: impl Source,
        input: BytesMut,
    ) -> anyhow::Result<Self> {
        anyhow::ensure!(head.status != StatusCode::SWITCHING_PROTOCOLS, "it switched protocols unasked");
        let decoder = BodyDecoder::of(head)?;
        if let BodyDecoder::Length(length) = decoder {
            headers.insert(CONTENT_LENGTH, length.into());
        }
        let body = EdgeBody::new(source, input, if method == "HEAD" { BodyDecoder::Done } else { decoder });
        Ok(Self { status: head.status, headers, rest: Rest::Streamed(body, None) })
    }

    /// Builds the caller's response. `audit` goes along with the body, and is written at its end.
    pub(crate) fn into_response(self, switch: Switch, mut audit: RequestAudit) -> Response<Body> {
        audit.answered(self.status);
        let mut response = Response::new(match self.rest {
            Rest::Upgraded(upgraded) => {
                switch.then(|caller| carry(TokioIo::new(caller), *upgraded, audit));
                whole(Bytes::new())
            }
            Rest::RefusedUpgrade(bytes) => finished(bytes, audit),
            Rest::Streamed(body, log_text) => body.stream(audit, log_text),
        });
        *response.status_mut() = self.status;
        *response.headers_mut() = self.headers;
        response
    }
}
