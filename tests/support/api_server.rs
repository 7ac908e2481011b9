//! A small Kubernetes API server in the test's own process. It keeps objects as JSON, serves lists
//! and watches, answers reviews, signs approved certificate requests, and fails when it is told to.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use edgegate::internals::Identity;
use futures::StreamExt;
use http::{Request, Response};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use rcgen::{CertificateSigningRequestParams, Issuer, KeyPair};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

type Body = UnsyncBoxBody<Bytes, Infallible>;

pub(crate) struct ApiServer {
    address: SocketAddr,
    state: Arc<Mutex<State>>,
    _accepting: AbortOnDropHandle<()>,
}

struct State {
    signer: Identity,
    /// By plural and name. The tests never use one name in two namespaces.
    objects: BTreeMap<(String, String), Value>,
    /// Every event, with its plural. An event's position is its resource version.
    history: Vec<(String, Value)>,
    watches: Vec<Watch>,
    rights: HashSet<String>,
    /// The status of every review about a node, whatever the rights.
    verdicts: BTreeMap<String, Value>,
    /// Requests that get no answer.
    ignored: Vec<String>,
    faults: Vec<(String, VecDeque<u16>)>,
    requests: Vec<String>,
}

struct Watch {
    plural: String,
    name: Option<String>,
    events: mpsc::UnboundedSender<Value>,
}

impl ApiServer {
    pub(crate) async fn start(signer: Identity) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let state = Arc::new(Mutex::new(State {
            signer,
            objects: BTreeMap::new(),
            history: Vec::new(),
            watches: Vec::new(),
            rights: HashSet::new(),
            verdicts: BTreeMap::new(),
            ignored: Vec::new(),
            faults: Vec::new(),
            requests: Vec::new(),
        }));
        let address = listener.local_addr().unwrap();
        let shared = state.clone();
        let accepting = tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                let state = shared.clone();
                let service = service_fn(move |request| serve(state.clone(), request));
                tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(socket), service));
            }
        });
        Self { address, state, _accepting: AbortOnDropHandle::new(accepting) }
    }

    pub(crate) fn kubeconfig(&self) -> Value {
        json!({
            "clusters": [{ "name": "test", "cluster": { "server": format!("http://{}", self.address) } }],
            "contexts": [{ "name": "test", "context": { "cluster": "test" } }],
            "current-context": "test",
        })
    }

    pub(crate) fn put(&self, plural: &str, object: Value) {
        self.state.lock().store(plural, object);
    }

    pub(crate) fn list(&self, plural: &str) -> Vec<Value> {
        self.state.lock().matching(plural, None)
    }

    /// Deletes the object without an event, and ends every watch with 410 Gone.
    pub(crate) fn delete_unseen(&self, plural: &str, name: &str) {
        let mut state = self.state.lock();
        state.objects.remove(&(plural.into(), name.into()));
        for watch in state.watches.drain(..) {
            watch.events.send(json!({ "type": "ERROR", "object": failure(410) })).ok();
        }
    }

    /// A right is `USER VERB SUBRESOURCE NODE`, with `*` for every node. The token `token-of-USER` is always valid,
    /// and `AUDIENCE:USER` for that audience.
    pub(crate) fn grant(&self, right: &str) {
        self.state.lock().rights.insert(right.into());
    }

    /// As an authorization webhook would.
    pub(crate) fn overrule(&self, node: &str, status: Value) {
        self.state.lock().verdicts.insert(node.into(), status);
    }

    /// Every open watch stays open and gets no more events, and the next request that matches `METHOD PLURAL` no answer.
    pub(crate) fn fall_silent(&self, request: &str) {
        let mut state = self.state.lock();
        state.watches.iter_mut().for_each(|watch| watch.plural.clear());
        state.ignored.push(request.into());
    }

    /// The next requests that match `METHOD PLURAL` get these statuses.
    pub(crate) fn fail(&self, request: &str, statuses: &[u16]) {
        self.state.lock().faults.push((request.into(), statuses.iter().copied().collect()));
    }

    /// How many requests matched `METHOD PLURAL`.
    pub(crate) fn count(&self, request: &str) -> usize {
        self.state.lock().requests.iter().filter(|seen| *seen == request).count()
    }
}

async fn serve(state: Arc<Mutex<State>>, request: Request<Incoming>) -> hyper::Result<Response<Body>> {
    let (head, body) = request.into_parts();
    let sent: Value = serde_json::from_slice(&body.collect().await?.to_bytes()).unwrap_or_default();
    let segments: Vec<_> = head.uri.path().split('/').skip_while(|segment| *segment != "v1").skip(1).collect();
    let (["namespaces", _, plural, rest @ ..] | [plural, rest @ ..]) = &segments[..] else { panic!("{}", head.uri) };
    let query: BTreeMap<_, _> = form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes()).collect();
    let selected = query.get("fieldSelector").and_then(|selector| selector.strip_prefix("metadata.name="));
    let at_address = query.get("fieldSelector").and_then(|it| it.strip_prefix("status.podIP=")?.split(',').next());

    let described = format!("{} {plural}", head.method);
    let is_ignored = state.lock().ignored.pop_if(|ignored| *ignored == described).is_some();
    if is_ignored {
        return std::future::pending().await;
    }
    let mut state = state.lock();
    let mut faults = state.faults.iter_mut().filter(|(matching, _)| *matching == described);
    let fault = faults.find_map(|(_, statuses)| statuses.pop_front());
    state.requests.push(described);
    let answer = match (fault, head.method.as_str(), rest) {
        (Some(status), ..) => Err(status),
        (_, "GET", []) if query.contains_key("watch") => {
            return Ok(state.watch(plural, selected, query["resourceVersion"].parse().unwrap()));
        }
        (_, "GET", []) if at_address.is_some() => {
            let pods =
                state.matching(plural, None).into_iter().filter(|pod| pod["status"]["podIP"].as_str() == at_address);
            Ok(json!({ "metadata": {}, "items": pods.collect::<Value>() }))
        }
        (_, "GET", []) => Ok(json!({
            "metadata": { "resourceVersion": state.history.len().to_string() },
            "items": state.matching(plural, selected),
        })),
        (_, "POST", []) => state.create(plural, sent),
        (_, "GET", [name]) => state.matching(plural, Some(name)).pop().ok_or(404),
        (_, "PATCH", [name, ..]) => state.patch(plural, name, &sent),
        (_, "DELETE", [name]) => state.delete(plural, name),
        _ => Err(405),
    };
    let (status, body) = answer.map_or_else(|status| (status, failure(status)), |object| (200, object));
    Ok(Response::builder().status(status).body(Full::from(body.to_string()).boxed_unsync()).unwrap())
}

impl State {
    fn matching(&self, plural: &str, name: Option<&str>) -> Vec<Value> {
        let matches = |key: &(String, String)| key.0 == plural && name.is_none_or(|name| key.1 == name);
        self.objects.iter().filter(|(key, _)| matches(key)).map(|(_, object)| object.clone()).collect()
    }

    fn watch(&mut self, plural: &str, name: Option<&str>, since: usize) -> Response<Body> {
        let (events, mut queued) = mpsc::unbounded_channel();
        let watch = Watch { plural: plural.into(), name: name.map(String::from), events };
        self.history[since..].iter().for_each(|(plural, event)| watch.offer(plural, event));
        self.watches.push(watch);
        let lines = futures::stream::poll_fn(move |cx| queued.poll_recv(cx));
        Response::new(StreamBody::new(lines.map(|event| Ok(Frame::data(format!("{event}\n").into())))).boxed_unsync())
    }

    fn announce(&mut self, kind: &str, plural: &str, object: &mut Value) {
        object["metadata"]["resourceVersion"] = (self.history.len() + 1).to_string().into();
        let event = json!({ "type": kind, "object": object });
        self.watches.iter().for_each(|watch| watch.offer(plural, &event));
        self.history.push((plural.into(), event));
    }

    fn store(&mut self, plural: &str, mut object: Value) -> Value {
        self.announce("MODIFIED", plural, &mut object);
        self.objects.insert((plural.into(), text(&object["metadata"]["name"]).into()), object.clone());
        object
    }

    fn create(&mut self, plural: &str, mut object: Value) -> Result<Value, u16> {
        let spec = object["spec"].clone();
        match plural {
            "tokenreviews" => {
                let prefix =
                    spec["audiences"][0].as_str().map_or("token-of-".into(), |audience| format!("{audience}:"));
                let user = text(&spec["token"]).strip_prefix(&prefix);
                let known = match user.and_then(|user| user.split_once(" of pod ")) {
                    Some((user, pod)) => {
                        json!({ "username": user, "extra": { "authentication.kubernetes.io/pod-name": [pod] } })
                    }
                    None => json!({ "username": user }),
                };
                object["status"] =
                    json!({ "authenticated": user.is_some(), "audiences": spec["audiences"], "user": known });
                return Ok(object);
            }
            "subjectaccessreviews" => {
                let [verb, subresource, node] =
                    ["verb", "subresource", "name"].map(|key| text(&spec["resourceAttributes"][key]));
                let has = |node| self.rights.contains(&format!("{} {verb} {subresource} {node}", text(&spec["user"])));
                object["status"] =
                    self.verdicts.get(node).cloned().unwrap_or(json!({ "allowed": has(node) || has("*") }));
                return Ok(object);
            }
            "certificatesigningrequests" => object["spec"]["username"] = "gateway".into(),
            _ => {}
        }
        let metadata = &mut object["metadata"];
        metadata["uid"] = self.history.len().to_string().into();
        if let Some(prefix) = metadata["generateName"].as_str() {
            metadata["name"] = format!("{prefix}{}", self.history.len()).into();
        }
        match self.matching(plural, Some(text(&metadata["name"]))).is_empty() {
            true => Ok(self.store(plural, object)),
            false => Err(409),
        }
    }

    fn patch(&mut self, plural: &str, name: &str, patch: &Value) -> Result<Value, u16> {
        let mut object = self.matching(plural, Some(name)).pop().ok_or(404u16)?;
        let read = &patch["metadata"]["resourceVersion"];
        if !read.is_null() && *read != object["metadata"]["resourceVersion"] {
            return Err(409);
        }
        // As in a strategic merge patch, conditions are merged by their type.
        let mut patch = patch.clone();
        if let Some(new) = patch.pointer_mut("/status/conditions").and_then(Value::as_array_mut) {
            let old = object["status"]["conditions"].as_array().cloned().unwrap_or_default();
            let kept: Vec<_> = old.into_iter().filter(|old| new.iter().all(|it| it["type"] != old["type"])).collect();
            new.retain(|condition| condition["$patch"] != "delete");
            new.extend(kept);
        }
        merge(&mut object, &patch);
        if object["status"]["conditions"][0]["type"] == "Approved" {
            object["status"]["certificate"] = self.sign(text(&object["spec"]["request"])).into();
        }
        Ok(self.store(plural, object))
    }

    fn delete(&mut self, plural: &str, name: &str) -> Result<Value, u16> {
        let mut object = self.objects.remove(&(plural.into(), name.into())).ok_or(404u16)?;
        self.announce("DELETED", plural, &mut object);
        Ok(object)
    }

    fn sign(&self, encoded: &str) -> String {
        let pem = String::from_utf8(BASE64_STANDARD.decode(encoded).unwrap()).unwrap();
        let mut request = CertificateSigningRequestParams::from_pem(&pem).unwrap();
        request.params.not_before = (SystemTime::now() - Duration::from_mins(5)).into();
        request.params.not_after = (SystemTime::now() + Duration::from_hours(24)).into();
        let key = KeyPair::from_pem(&self.signer.key).unwrap();
        let issuer = Issuer::from_ca_cert_pem(&self.signer.certificate, key).unwrap();
        BASE64_STANDARD.encode(request.signed_by(&issuer).unwrap().pem())
    }
}

impl Watch {
    fn offer(&self, plural: &str, event: &Value) {
        if self.plural == plural && self.name.as_ref().is_none_or(|name| event["object"]["metadata"]["name"] == **name)
        {
            self.events.send(event.clone()).ok();
        }
    }
}

fn merge(object: &mut Value, patch: &Value) {
    match patch.as_object() {
        Some(fields) => {
            fields.iter().for_each(|(key, value)| merge(&mut object[key], value));
            object.as_object_mut().into_iter().for_each(|merged| merged.retain(|_, value| !value.is_null()));
        }
        None => *object = patch.clone(),
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn failure(code: u16) -> Value {
    json!({ "kind": "Status", "apiVersion": "v1", "status": "Failure", "message": format!("status {code}"), "reason": "Test", "code": code })
}
