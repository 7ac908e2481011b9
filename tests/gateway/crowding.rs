//! A caller with a token, good or bad, keeps nobody else out.

use std::net::Ipv4Addr;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use edgegate::internals::{Caller, ProxyHeader};
use futures::future::join_all;
use serde_json::json;
use tokio::time::{sleep, timeout};

use crate::fixture::{A, Fleet, LOGS, assert_contains, cluster};
use crate::support::rude_http2::RudeHttp2;

async fn rude(fleet: &Fleet) -> RudeHttp2 {
    RudeHttp2::connect(&fleet.anonymous(), "edge-a").await.unwrap()
}

async fn scrape(caller: &Caller, user: &str) -> u16 {
    let token = format!("Bearer token-of-{user}");
    caller.connect(A).await.unwrap().get("/metrics", &[("Authorization", &token)]).await.unwrap().status.as_u16()
}

#[tokio::test]
async fn a_token_with_no_rights_earns_no_place() {
    let (_api, fleet) =
        cluster(|_, settings| settings["limits"] = json!({ "connections": 1, "requestHead": "1h" })).await;
    let mut nobody = rude(&fleet).await;
    let stream = nobody.get("/pods", "token-of-nobody").await.unwrap();
    nobody.answered(stream).await.unwrap();
    fleet.assert_exec_works().await;
}

#[tokio::test]
async fn a_connection_ends_although_its_caller_ignores_goaway_or_resets_every_request() {
    let (_api, fleet) = cluster(|api, settings| {
        settings["limits"] = json!({ "idle": "2s", "requestHead": "2s" });
        api.grant("scraper get healthz *");
    })
    .await;
    let linger = async |resets| {
        let mut connection = rude(&fleet).await;
        let stream = connection.get("/healthz", "token-of-scraper").await?;
        connection.answered(stream).await?;
        connection.reset(stream).await?;
        for number in 0..600 {
            let stream = connection.get("/pods", &format!("made-up-{}", number % 2)).await?;
            if resets { connection.reset(stream).await } else { connection.answered(stream).await.map(drop) }?;
            sleep(Duration::from_millis(100)).await;
        }
        anyhow::Ok(())
    };
    let (ignoring, resetting) = tokio::join!(linger(false), linger(true));
    assert!(ignoring.is_err() && resetting.is_err(), "a connection outlived 600 requests");
    assert_eq!(fleet.requests_at_edge(), 2);
}

#[tokio::test]
async fn no_user_takes_every_connection() {
    let (_api, fleet) = cluster(|api, settings| {
        settings["limits"] = json!({ "connections": 8 });
        api.grant("scraper get metrics *");
    })
    .await;
    let mut held = Vec::new();
    let mut statuses = Vec::new();
    for _ in 0..8 {
        let mut connection = fleet.anonymous().connect(A).await.unwrap();
        statuses
            .push(connection.get("/metrics", &[("Authorization", "Bearer token-of-scraper")]).await.unwrap().status);
        held.push(connection);
    }
    assert_eq!(statuses, [200, 200, 200, 200, 200, 200, 503, 503]);
    fleet.assert_exec_works().await;
}

#[tokio::test]
async fn made_up_tokens_slow_only_their_own_source_even_behind_one_relay() {
    let (api, fleet) = cluster(|api, _| api.grant("scraper get metrics *")).await;
    let relayed_from = |host| {
        let source = (Ipv4Addr::new(10, 0, 0, host), 1).into();
        let header = ProxyHeader::between(source, "192.168.1.100:10351".parse().unwrap());
        fleet.anonymous().behind(&ProxyHeader { is_from_own_host: true, ..header }).unwrap()
    };
    let mut flood =
        join_all((0..100).map(async |_| RudeHttp2::connect(&relayed_from(1), "edge-a").await.unwrap())).await;
    for number in 0..800 {
        flood[number % 100].get("/metrics", &format!("made-up-{number}")).await.unwrap();
    }
    assert_eq!(scrape(&relayed_from(2), "scraper").await, 200);
    // Those that wait too long are given up, so the count then stands still.
    sleep(Duration::from_secs(3)).await;
    assert!((20..100).contains(&api.count("POST tokenreviews")), "{}", api.count("POST tokenreviews"));
}

#[tokio::test]
async fn a_scraper_that_takes_no_answer_leaves_places_for_another() {
    let (_api, fleet) = cluster(|api, settings| {
        settings["limits"] = json!({ "streamsPerNode": 16 });
        ["stalled", "scraper"].iter().for_each(|user| api.grant(&format!("{user} get metrics *")));
    })
    .await;
    let mut held = Vec::new();
    for _ in 0..16 {
        let mut connection = rude(&fleet).await;
        // The gateway inflates this answer, so it is still reading when the closed window stops it.
        let stream = connection.get("/metrics", "token-of-stalled").await.unwrap();
        connection.answered(stream).await.unwrap();
        held.push(connection);
    }
    assert_eq!([scrape(&fleet.anonymous(), "stalled").await, scrape(&fleet.anonymous(), "scraper").await], [429, 200]);
}

#[tokio::test]
async fn reset_requests_count_until_the_edge_has_let_them_go() {
    let (_api, fleet) = cluster(|api, settings| {
        settings["limits"] = json!({ "streamsPerNode": 8 });
        api.grant("reader get proxy *");
    })
    .await;
    let mut most = 0;
    for _ in 0..40 {
        let mut connection = rude(&fleet).await;
        let stream = connection.get(&format!("{LOGS}?follow=true"), "token-of-reader").await.unwrap();
        timeout(Duration::from_mins(1), connection.answered(stream)).await.unwrap().unwrap();
        connection.reset(stream).await.unwrap();
        most = fleet.edge.0.observed.open_streams.load(Relaxed).max(most);
    }
    assert!((2..=8).contains(&most), "the edge had {most} streams");
    fleet.streams_return_to_zero().await;
    assert_contains(&fleet.get(LOGS).await.text, &["hello from edge-a"]);
}
