use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use futures::FutureExt;
use futures::future::{BoxFuture, join_all};

use super::upkeep::SWEEP;
use super::*;
use crate::nodes::Node;
use crate::pki::{Authority, Epoch, Issued};
use crate::sim::TestCa;

const API_SERVER: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(10, 9, 0, 1));
const SCRAPER: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(10, 9, 0, 2));

struct SlowIssuer {
    authority: Authority,
    calls: AtomicUsize,
    away: AtomicBool,
    /// Signs ten certificates a second, in turn.
    signer: tokio::sync::Mutex<()>,
}

impl Issuer for SlowIssuer {
    fn issue<'a>(&'a self, spec: &'a Spec) -> BoxFuture<'a, anyhow::Result<Issued>> {
        self.calls.fetch_add(1, Relaxed);
        async {
            let _turn = self.signer.lock().await;
            tokio::time::sleep(Duration::from_millis(100)).await;
            anyhow::ensure!(!self.away.load(Relaxed), "no signer");
            self.authority.sign(spec, Duration::from_hours(1))
        }
        .boxed()
    }

    fn epoch(&self) -> Option<Epoch> {
        None
    }
}

fn setup() -> (Arc<Directory>, Arc<SlowIssuer>, Arc<CertificateCache>) {
    let directory = Arc::new(Directory::of(&[("a", &["10.0.0.1"])]));
    let authority = TestCa::new("ca").unwrap().authority().unwrap();
    let issuer = Arc::new(SlowIssuer { authority, calls: 0.into(), away: false.into(), signer: ().into() });
    let cache =
        CertificateCache::new(directory.clone(), issuer.clone(), Store::Nowhere, Some(3), Arc::default()).unwrap();
    tokio::spawn(cache.clone().maintain());
    (directory, issuer, cache)
}

fn node_a() -> Subject {
    Subject::Node("a".parse().unwrap())
}

#[tokio::test(start_paused = true)]
async fn a_burst_is_minted_once_and_dropped_with_the_node() {
    let (directory, issuer, cache) = setup();
    let subject = node_a();
    assert!(join_all((0..100).map(|_| cache.get(&subject, API_SERVER))).await.iter().all(Result::is_ok));
    assert_eq!(issuer.calls.load(Relaxed), 1);

    directory.remove("a");
    assert!(matches!(cache.get(&subject, API_SERVER).await, Err(Unavailable::NoAddress)));
    tokio::time::sleep(SWEEP * 2).await;
    assert!(cache.slots.is_empty());
}

#[tokio::test(start_paused = true)]
async fn the_last_good_certificate_serves_while_the_signer_is_away() {
    let (directory, issuer, cache) = setup();
    let first = cache.get(&node_a(), API_SERVER).await.unwrap();
    issuer.away.store(true, Relaxed);
    directory.upsert(Node::new("a".parse().unwrap(), ["10.0.0.1", "10.0.0.2"]));
    for _ in 0..600 {
        assert!(Arc::ptr_eq(&cache.get(&node_a(), API_SERVER).await.unwrap(), &first));
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    assert!(issuer.calls.load(Relaxed) <= 8, "attempts back off");

    issuer.away.store(false, Relaxed);
    tokio::time::sleep(RETRIES.longest + SWEEP * 2).await;
    assert_eq!(cache.get(&node_a(), API_SERVER).await.unwrap().spec.addresses.len(), 3);
}

#[tokio::test(start_paused = true)]
async fn joins_are_debounced_and_the_fleet_is_capped() {
    let (directory, issuer, cache) = setup();
    cache.get(&Subject::Fleet, API_SERVER).await.unwrap();
    let joins = (2..50).map(async |host| {
        tokio::time::sleep(Duration::from_millis(host * 10)).await;
        directory.upsert(Node::new(format!("n{host}").parse().unwrap(), [format!("10.0.0.{host}").as_str()]));
        cache.get(&Subject::Fleet, API_SERVER).await.unwrap().spec.addresses.len()
    });
    assert_eq!(join_all(joins).await, [3; 48]);
    assert_eq!(issuer.calls.load(Relaxed), 2);
}

#[tokio::test(start_paused = true)]
async fn an_address_that_keeps_changing_starves_no_handshake() {
    let (directory, _, cache) = setup();
    cache.get(&node_a(), API_SERVER).await.unwrap();
    let flapping = async {
        for host in 2..250 {
            directory.upsert(Node::new("a".parse().unwrap(), [format!("10.0.0.{host}").as_str()]));
            tokio::time::sleep(Duration::from_millis(30)).await;
        }
    };
    let subject = node_a();
    tokio::select! {
        biased;
        () = flapping => panic!("the handshake waited for the changes to stop"),
        served = cache.get(&subject, API_SERVER) => assert!(served.is_ok()),
    }
}

fn add_nodes(directory: &Directory, count: u32) -> Vec<Subject> {
    let add = |number| {
        let address = std::net::Ipv4Addr::from(0x0a01_0000 + number).to_string();
        let node = Node::new(format!("n{number}").parse().unwrap(), [address.as_str()]);
        directory.upsert(node.clone());
        Subject::Node(node.name)
    };
    (0..count).map(add).collect()
}

#[tokio::test(start_paused = true)]
async fn every_certificate_is_asked_for_ahead_and_a_handshake_waits_behind_no_scraper() {
    let (directory, issuer, cache) = setup();
    let subjects = add_nodes(&directory, 1000);
    subjects.iter().for_each(|subject| cache.ask_ahead(subject));
    let scraping =
        join_all(subjects[1000 - WAITING_FOR_ONE_CALLER..].iter().map(|subject| cache.get(subject, SCRAPER)));
    let signed_meanwhile = async {
        tokio::task::yield_now().await;
        let one_too_many = cache.get(&subjects[500], SCRAPER).now_or_never();
        assert!(matches!(one_too_many, Some(Err(Unavailable::Queued))));
        tokio::time::sleep(SWEEP * 2).await;
        let before = cache.progress().signed;
        // The scraper waits for this one too, at the end of its queue.
        cache.get(&subjects[999], API_SERVER).await.unwrap();
        cache.progress().signed - before
    };
    tokio::select! {
        _ = scraping => panic!("the scraper was served first"),
        signed = signed_meanwhile => assert!(signed <= CONCURRENT_FOR_ONE_CALLER + CONCURRENT_IN_BACKGROUND + 1),
    }

    tokio::time::sleep(Duration::from_mins(2)).await;
    assert_eq!(issuer.calls.load(Relaxed), 1000);
    for subject in &subjects {
        assert_eq!(*cache.get(subject, API_SERVER).await.unwrap().spec, Spec::allowed(subject, &directory).unwrap());
    }
}

#[tokio::test(start_paused = true)]
async fn a_stored_certificate_that_does_not_fit_never_replaces_one_that_does() {
    let (_directory, issuer, cache) = setup();
    let stored = |addresses: &[&str], minutes| {
        let spec = Spec { subject: node_a(), addresses: addresses.iter().map(|it| it.parse().unwrap()).collect() };
        let issued = issuer.authority.sign(&spec, Duration::from_hours(1)).unwrap();
        Serving::new(issued, SystemTime::now() + Duration::from_mins(minutes)).unwrap()
    };
    for (addresses, minutes, is_taken) in [
        (&["10.0.0.9", "a"], 5, true),
        (&["10.0.0.1", "a"], 1, true),
        (&["10.0.0.9", "a"], 9, false),
        (&["10.0.0.1", "a"], 0, false),
        (&["10.0.0.1", "a"], 2, true),
    ] {
        let serving = stored(addresses, minutes);
        let key = serving.key.clone();
        cache.adopt(serving);
        assert_eq!(Arc::ptr_eq(&cache.held()[0].key, &key), is_taken, "{addresses:?} {minutes}");
    }
}
