//! TokenReviews and SubjectAccessReviews, cached as a kubelet caches them.

use std::fmt::Debug;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec};
use k8s_openapi::api::authorization::v1::{ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec};
use kube::api::PostParams;
use kube::{Api, Client, Resource};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::cache::{ExpiringCache, Key};
use super::lent::outlives_its_role;
use super::turns::Turns;
use super::{Access, Identity, ReviewFailed};
use crate::config::Clients;
use crate::kube::call_retrying;
use crate::net::Slots;
use crate::telemetry::{Throttle, printable, warn_throttled};
use crate::wire::{NodeName, sha256};

const TOKEN_LIFETIME: Duration = Duration::from_mins(2);
/// With one recheck and one review, a revoked right ends its streams within a kubelet's five minutes.
/// The range keeps a fleet's decisions from expiring together.
const ALLOW_SECONDS: RangeInclusive<u64> = 180..=280;
const DENY_LIFETIME: Duration = Duration::from_secs(30);
const CACHED_TOKENS: usize = 32_768;
/// One for each caller, node and subresource.
const CACHED_DECISIONS: usize = 131_072;
/// Each kind has its own, so that a flood of tokens holds up nobody who has authenticated.
const CONCURRENT_REVIEWS: usize = 32;
/// Anyone can send a token, and each request holds its head while it waits.
const WAITING_TOKENS: usize = 1536;
/// How many of the concurrent reviews one source of tokens may have, and one user.
const REVIEWS_PER_SOURCE: usize = 4;
const REVIEWS_PER_USER: usize = 24;
const TURN_WAIT: Duration = Duration::from_secs(10);

/// Asks the API server about tokens and rights, and caches its answers.
pub(crate) struct Reviewer {
    client: Client,
    /// Without this, a right to all nodes is enough, although an authorizer may still deny one of them.
    reviews_each_node: bool,
    tokens: ExpiringCache<Result<Option<Arc<Identity>>, ReviewFailed>>,
    decisions: ExpiringCache<Result<bool, ReviewFailed>>,
    waiting_tokens: Arc<Slots<IpAddr>>,
    sources: Turns<IpAddr>,
    users: Turns<String>,
    token_reviews: Semaphore,
    access_reviews: Semaphore,
    warnings: Throttle,
}

#[derive(Clone, Copy, Serialize)]
struct Question<'a> {
    caller: &'a Identity,
    verb: &'a str,
    subresource: &'a str,
    /// `None` stands for all nodes.
    node: Option<&'a NodeName>,
}

impl Question<'_> {
    fn key(&self) -> Result<Key, ReviewFailed> {
        serde_json::to_vec(self)
            .map(|text| sha256(&text))
            .map_err(|error| ReviewFailed::Unanswered(error.to_string().into()))
    }
}

impl Reviewer {
    /// Makes a reviewer with empty caches.
    pub(crate) fn new(client: Client, settings: &Clients) -> Self {
        Self {
            client,
            reviews_each_node: settings.review_each_node,
            tokens: ExpiringCache::new(CACHED_TOKENS),
            decisions: ExpiringCache::new(CACHED_DECISIONS),
            waiting_tokens: Slots::new(WAITING_TOKENS),
            sources: Turns::new(REVIEWS_PER_SOURCE),
            users: Turns::new(REVIEWS_PER_USER),
            token_reviews: Semaphore::new(CONCURRENT_REVIEWS),
            access_reviews: Semaphore::new(CONCURRENT_REVIEWS),
            warnings: Throttle::default(),
        }
    }

    /// With no `audience`, the token must be meant for the API server.
    pub(super) async fn token(
        &self,
        token: &str,
        audience: Option<&str>,
        source: IpAddr,
    ) -> Result<Option<Arc<Identity>>, ReviewFailed> {
        let key = sha256(format!("{audience:?}{token}").as_bytes());
        if let Some(known) = self.tokens.peek(&key) {
            return known;
        }
        let crowded = || ReviewFailed::Crowded(source);
        let _waiting = self.waiting_tokens.take(source).ok_or_else(crowded)?;
        let turn = timeout(TURN_WAIT, self.sources.wait(source)).await.map_err(|_| crowded())?;
        let fetch = async {
            turn.charge();
            let spec = TokenReviewSpec { token: Some(token.to_owned()), audiences: audience.map(|it| vec![it.into()]) };
            let reviewed = self.create(&self.token_reviews, TokenReview { spec, ..TokenReview::default() }).await;
            let identity = reviewed.map(|review| {
                let status = review.status.filter(|status| status.authenticated == Some(true))?;
                let is_meant = audience.is_none_or(|wanted| status.audiences.iter().flatten().any(|it| it == wanted));
                let user = status.user.filter(|_| is_meant)?;
                let name = user.username.filter(|name| !outlives_its_role(name, token))?;
                let groups = user.groups.unwrap_or_default();
                Some(Arc::new(Identity { name, uid: user.uid, groups, extra: user.extra }))
            });
            if !matches!(identity, Ok(None)) {
                turn.refund();
            }
            let lifetime = lifetime(identity.as_ref().map(Option::is_some).ok(), TOKEN_LIFETIME);
            (identity, lifetime)
        };
        self.tokens.get(key, fetch).await
    }

    pub(super) async fn allows(
        &self,
        caller: &Identity,
        Access { verb, subresources }: Access,
        node: Option<&NodeName>,
    ) -> Result<bool, ReviewFailed> {
        let scopes = match node {
            Some(_) if !self.reviews_each_node => &[None, node][..],
            _ => &[node],
        };
        let about = |node| subresources.iter().map(move |subresource| Question { caller, verb, subresource, node });
        // A right that is known waits for no other review, which matters while the API server is away.
        for question in scopes.iter().flat_map(|node| about(*node)) {
            if matches!(self.decisions.peek(&question.key()?), Some(Ok(true))) {
                return Ok(true);
            }
        }
        for node in scopes {
            let mut failure = Ok(());
            for question in about(*node) {
                match self.ask(question).await {
                    Ok(true) => return Ok(true),
                    Ok(false) => {}
                    Err(failed) => failure = Err(failed),
                }
            }
            failure?;
        }
        Ok(false)
    }

    async fn ask(&self, question: Question<'_>) -> Result<bool, ReviewFailed> {
        let Question { caller, verb, subresource, node } = question;
        let fetch = async {
            let spec = SubjectAccessReviewSpec {
                user: Some(caller.name.clone()),
                uid: caller.uid.clone(),
                groups: Some(caller.groups.clone()),
                extra: caller.extra.clone(),
                resource_attributes: Some(ResourceAttributes {
                    verb: Some(verb.into()),
                    version: Some("v1".into()),
                    resource: Some("nodes".into()),
                    subresource: Some(subresource.into()),
                    name: node.map(NodeName::to_string),
                    ..ResourceAttributes::default()
                }),
                non_resource_attributes: None,
            };
            let review = SubjectAccessReview { spec, ..SubjectAccessReview::default() };
            let reviewed = match timeout(TURN_WAIT, self.users.wait(caller.name.clone())).await {
                Ok(_turn) => self.create(&self.access_reviews, review).await,
                Err(_) => Err(self.failure(format!("reviews for {} wait too long", printable(&caller.name)))),
            };
            let allowed = reviewed.and_then(|review| {
                let status = review.status.unwrap_or_default();
                // An authorizer that could not decide has not said no, so that must revoke nothing.
                match status
                    .evaluation_error
                    .filter(|error| !error.is_empty() && !status.allowed && status.denied != Some(true))
                {
                    Some(error) => Err(self.failure(format!("the API server could not decide: {}", printable(&error)))),
                    None => Ok(status.allowed),
                }
            });
            let lifetime = lifetime(allowed.clone().ok(), Duration::from_secs(fastrand::u64(ALLOW_SECONDS)));
            (allowed, lifetime)
        };
        self.decisions.get(question.key()?, fetch).await
    }

    async fn create<K>(&self, turns: &Semaphore, review: K) -> Result<K, ReviewFailed>
    where
        K: Resource<DynamicType = ()> + Clone + Debug + Serialize + DeserializeOwned,
    {
        let created = Box::pin(call_retrying(|| async {
            let _turn = turns.acquire().await;
            Api::<K>::all(self.client.clone()).create(&PostParams::default(), &review).await
        }));
        created.await.map_err(|error| {
            let reason = format!("the gateway cannot create a {}: {error}", K::kind(&()));
            warn_throttled!(self.warnings, "{reason}");
            match error.code() {
                Some(403) => ReviewFailed::LacksRights(reason.into()),
                _ => ReviewFailed::Unanswered(reason.into()),
            }
        })
    }

    fn failure(&self, reason: String) -> ReviewFailed {
        warn_throttled!(self.warnings, "{reason}");
        ReviewFailed::Unanswered(reason.into())
    }
}

fn lifetime(granted: Option<bool>, if_granted: Duration) -> Duration {
    match granted {
        Some(true) => if_granted,
        Some(false) => DENY_LIFETIME,
        None => Duration::ZERO,
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicU16;
    use std::sync::atomic::Ordering::Relaxed;

    use tokio::time::timeout;

    use super::*;
    use crate::auth::{Gatekeeper, Revocation, Target};

    #[tokio::test(start_paused = true)]
    async fn a_revoked_right_is_noticed_within_five_minutes_and_an_outage_revokes_nothing() {
        static VERDICT: AtomicU16 = AtomicU16::new(200);
        let api_server = tower::service_fn(async |_: http::Request<kube::client::Body>| {
            let verdict = VERDICT.load(Relaxed);
            let review = serde_json::json!({ "spec": {}, "status": { "allowed": verdict == 200 } });
            let body = kube::client::Body::from(review.to_string().into_bytes());
            http::Response::builder().status(if verdict == 403 { 200 } else { verdict }).body(body)
        });
        let reviewer = Reviewer::new(Client::new(api_server, "default"), &Clients::default());
        let gatekeeper = Arc::new(Gatekeeper::Cluster(Box::new(reviewer)));
        let access = Access { verb: "get", subresources: &["proxy"] };
        let authorize = async |node: &str| {
            gatekeeper.authorize(Arc::default(), access, node.parse().unwrap(), Target::Kubelet).await
        };

        let permit = authorize("a").await.unwrap().unwrap();
        for verdict in [500, 200] {
            VERDICT.store(verdict, Relaxed);
            assert!(timeout(Duration::from_mins(20), permit.revoked()).await.is_err());
        }
        let permit = authorize("b").await.unwrap().unwrap();
        VERDICT.store(403, Relaxed);
        let revocation = timeout(Duration::from_mins(5), permit.revoked()).await.unwrap();
        assert_eq!(revocation, Revocation::RightLost { user: String::new(), access });
    }
}
