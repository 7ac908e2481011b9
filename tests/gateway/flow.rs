//! No stream can stall, cut or crash another.

use std::time::Duration;

use edgegate::internals::{Exec, Outcome, Page, Protocol, Received, sha256};
use futures::StreamExt;
use serde_json::json;

use crate::fixture::{A, B, Fleet, PROTOCOLS, assert_contains, setup};
use crate::support::kubelet::commands::sequence;
use crate::support::{Gateway, eventually};

/// About 15 MB, which is more than the sockets on the way hold.
const MANY: u64 = 2_000_000;
const MANY_LINES: [&str; 2] = ["seq", "2000000"];

fn assert_whole(outcome: &Outcome) {
    assert_eq!(outcome.exit, Ok(0));
    assert!(outcome.stdout == sequence(1..=MANY).as_bytes(), "{} bytes arrived", outcome.stdout.len());
}

#[track_caller]
fn assert_visibly_cut(outcome: &Outcome, parts: &[&str]) {
    assert_contains(outcome.exit.as_ref().unwrap_err(), parts);
    assert!(sequence(1..=MANY).as_bytes().starts_with(&outcome.stdout), "a wrong byte arrived");
}

/// Writes stdin until the gateway has taken none for a second.
async fn stuff(exec: &mut Exec) {
    for _ in 0..6400 {
        if tokio::time::timeout(Duration::from_secs(1), exec.input.write(&vec![b'x'; 32 << 10])).await.is_err() {
            return;
        }
    }
    panic!("200 MB of unread stdin was accepted");
}

#[tokio::test]
async fn a_reader_that_stops_holds_up_nobody_and_loses_nothing() {
    let fleet = Fleet::new().await;
    for protocol in PROTOCOLS {
        let stopped = fleet.exec(protocol, &MANY_LINES).await;
        fleet.metric_becomes("spool_bytes ", |bytes| bytes > 1 << 20).await;
        fleet.assert_exec_works().await;
        assert_whole(&stopped.finish().await.unwrap());
        fleet.streams_return_to_zero().await;
    }
}

#[tokio::test]
async fn a_slow_log_reader_loses_nothing() {
    let fleet = Fleet::new().await;
    let mut connection = fleet.caller().connect(A).await.unwrap();
    let stopped = connection.send("GET", "/containerLogs/default/seq-1500000/main", &[]).await.unwrap();
    fleet.metric_becomes("spool_bytes ", |bytes| bytes > 0).await;
    assert!(Page::read(stopped).await.unwrap().text == sequence(1..=1_500_000));
}

#[tokio::test]
async fn unread_stdin_blocks_only_its_own_stream() {
    let fleet = Fleet::new().await;
    for protocol in PROTOCOLS {
        let mut deaf = fleet.exec(protocol, &["sleep", "600"]).await;
        stuff(&mut deaf).await;
        fleet.assert_exec_works().await;
        // Its close waits behind the stdin that nobody reads, and must be noticed all the same.
        drop(deaf);
        fleet.metric_becomes("streams ", |open| open == 0).await;
        fleet.assert_exec_works().await;
    }
}

#[tokio::test]
async fn a_stream_stuck_on_stdin_gives_its_place_to_others_and_an_idle_one_does_not() {
    let fleet = Fleet::with(json!({ "limits": { "streamsPerNode": 2 } })).await;
    let mut shell = fleet.exec(Protocol::Spdy, &["head", "-c", "2"]).await;
    let mut deaf = fleet.exec(Protocol::Spdy, &["sleep", "600"]).await;
    stuff(&mut deaf).await;
    eventually("a place", async || (fleet.get("/healthz").await.status == 200).then_some(())).await;
    assert_contains(&deaf.finish().await.unwrap().exit.unwrap_err(), &["stdin was not being read"]);
    shell.input.write(b"hi").await.unwrap();
    assert_eq!(shell.finish().await.unwrap().stdout, b"hi");
}

#[tokio::test]
async fn an_upload_arrives_whole_in_frames_of_any_size() {
    let fleet = Fleet::new().await;
    let upload = sequence(1..=MANY).into_bytes();
    let sum: Vec<_> = sha256(&upload).iter().map(|byte| format!("{byte:02x}")).collect();
    for protocol in PROTOCOLS {
        for frame_size in [3000, 32 << 10, upload.len()] {
            let mut exec = fleet.exec(protocol, &["sha256sum"]).await;
            for frame in upload.chunks(frame_size) {
                exec.input.write(frame).await.unwrap();
            }
            exec.input.close().await.unwrap();
            assert_eq!(exec.finish().await.unwrap().stdout, format!("{}  -\n", sum.concat()).as_bytes());
        }
    }
}

#[tokio::test]
async fn commands_that_end_while_stdin_flows_never_harm_the_edge_or_fake_a_success() {
    let fleet = Fleet::new().await;
    let run = async |protocol| {
        let Exec { mut input, mut output } = fleet.exec(protocol, &["head", "-c", "5000"]).await;
        let outcome = tokio::select! {
            outcome = output.finish() => outcome.unwrap(),
            () = async { loop { input.write(&[b'x'; 4096]).await.unwrap(); } } => unreachable!(),
        };
        match outcome.exit {
            Ok(code) => assert_eq!((code, outcome.stdout.len()), (0, 5000)),
            // The edge's own reset can discard the status, and nothing else may.
            Err(failure) => assert_contains(&failure, &["before the command's exit status arrived"]),
        }
    };
    futures::stream::iter(PROTOCOLS.repeat(100)).for_each_concurrent(4, run).await;
    assert_eq!((fleet.requests_at_edge(), fleet.metric("tunnel_events_total{event=\"lost\"}").await), (200, 0));
    // A command that ends while its stdin is open and quiet has no such excuse.
    for protocol in PROTOCOLS.repeat(20) {
        let mut exec = fleet.exec(protocol, &["head", "-c", "5000"]).await;
        exec.input.write(&[b'x'; 8000]).await.unwrap();
        assert_eq!(exec.finish().await.unwrap(), Outcome { stdout: [b'x'; 5000].into(), exit: Ok(0) });
    }
    fleet.streams_return_to_zero().await;
}

#[tokio::test]
async fn pings_during_the_tail_of_the_output_do_not_cut_it() {
    let fleet = Fleet::new().await;
    for protocol in PROTOCOLS {
        let Exec { mut input, mut output } = fleet.exec(protocol, &MANY_LINES).await;
        let pinging = async {
            while input.ping().await.is_ok() {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
        };
        tokio::select! { outcome = output.finish() => assert_whole(&outcome.unwrap()), () = pinging => panic!("closed early") }
    }
}

#[tokio::test]
async fn a_dropped_tunnel_is_a_failure_and_never_a_short_success() {
    let fleet = Fleet::new().await;
    for protocol in PROTOCOLS {
        let edge = fleet.gateway.edge("edge-b").await;
        let connection = fleet.caller().connect(B).await.unwrap();
        let mut exec = connection.exec(protocol, "web", &["seq", "999999999999"]).await.unwrap();
        assert!(matches!(exec.output.next().await.unwrap(), Received::Stdout(_)));
        drop(edge);
        assert_contains(&exec.finish().await.unwrap().exit.unwrap_err(), &["the stream was cut", "tunnel"]);
    }
}

#[tokio::test]
async fn a_lone_stream_past_the_spools_bound_pushes_back_and_stays_whole() {
    let fleet = Fleet::with(json!({ "limits": { "spoolPerStream": "1MiB", "tunnelSilence": "3s" } })).await;
    let stopped = fleet.exec(Protocol::Spdy, &MANY_LINES).await;
    fleet.metric_becomes("spool_bytes ", |bytes| bytes > 512 << 10).await;
    // Longer than the tunnel may be silent.
    tokio::time::sleep(Duration::from_secs(5)).await;
    assert!(fleet.metric("spool_bytes ").await <= 1 << 20);
    fleet.logs(&["WARN", "the spool cannot take", "edge-a", "spoolPerStream"]).await;
    assert_whole(&stopped.finish().await.unwrap());
}

#[tokio::test]
async fn an_edge_that_goes_while_it_is_pushed_back_is_noticed() {
    let Fleet { gateway, edge } =
        Fleet::with(json!({ "limits": { "spoolPerStream": "1MiB", "tunnelSilence": "3s" } })).await;
    let connection = gateway.caller().connect(A).await.unwrap();
    let _stopped = connection.exec(Protocol::Spdy, "web", &["seq", "999999999999"]).await.unwrap();
    gateway.metric_becomes("spool_bytes ", |bytes| bytes > 512 << 10).await;
    drop(edge);
    gateway.metric_becomes("tunnels ", |tunnels| tunnels == 0).await;
}

#[tokio::test]
async fn beside_another_stream_only_the_one_past_the_bound_ends() {
    for (protocol, limit) in PROTOCOLS.into_iter().zip(["spoolPerStream", "spoolTotal"]) {
        let fleet = Fleet::with(json!({ "limits": { limit: "1MiB" } })).await;
        let mut shell = fleet.exec(protocol, &["head", "-c", "2"]).await;
        let stopped = fleet.exec(protocol, &MANY_LINES).await;
        fleet.streams_at_edge_fall_to(1).await;
        assert_visibly_cut(&stopped.finish().await.unwrap(), &["read too slowly", limit]);
        shell.input.write(b"hi").await.unwrap();
        assert_eq!(shell.finish().await.unwrap().stdout, b"hi");
        fleet.streams_return_to_zero().await;
        fleet.logs(&["WARN", "the spool cannot take", "edge-a", limit]).await;
    }
}

#[tokio::test]
async fn a_failing_spool_disk_ends_only_the_stream_that_needs_it() {
    // A limit on file size fails writes as a full disk does.
    let fleet = Fleet::around(Gateway::start_after(setup(&json!({})), "trap '' XFSZ && ulimit -f 1024").await).await;
    let stopped = fleet.exec(Protocol::Spdy, &MANY_LINES).await;
    fleet.streams_at_edge_fall_to(0).await;
    assert_visibly_cut(&stopped.finish().await.unwrap(), &["could not spool", "spoolDir"]);
    fleet.assert_exec_works().await;
    fleet.streams_return_to_zero().await;
}

#[tokio::test]
async fn a_caller_that_never_reads_again_is_dropped_with_its_spool() {
    let fleet = Fleet::with(json!({ "limits": { "callerSilence": "3s" } })).await;
    let idle = fleet.descriptors();
    let _vanished = fleet.exec(Protocol::Spdy, &["seq", "999999999999"]).await;
    fleet.streams_return_to_zero().await;
    eventually("its descriptors to close", async || (fleet.descriptors() <= idle).then_some(())).await;
}

#[tokio::test]
async fn unread_stdin_holds_little_kernel_memory() {
    let fleet = Fleet::new().await;
    let mut deaf = fleet.exec(Protocol::Spdy, &["sleep", "600"]).await;
    stuff(&mut deaf).await;
    let sockets = std::fs::read_to_string("/proc/net/tcp").unwrap();
    let unread = sockets.lines().filter_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [_, local, _, _, queues, ..] if local == format!("0100007F:{:04X}", fleet.kubelet.port()) => {
            u32::from_str_radix(queues.split_once(':')?.1, 16).ok()
        }
        _ => None,
    });
    let unread: u32 = unread.sum();
    assert!((1..=288 << 10).contains(&unread), "{unread} bytes");
}

#[tokio::test]
async fn a_stream_stuck_on_stdin_ends_in_time_when_its_client_cannot_be_probed() {
    let fleet = Fleet::with(json!({ "limits": { "callerSilence": "4s" } })).await;
    let mut deaf = fleet.exec(Protocol::Spdy, &["sleep", "50"]).await;
    stuff(&mut deaf).await;
    assert_contains(
        &deaf.finish().await.unwrap().exit.unwrap_err(),
        &["neither read its stdin", "limits.callerSilence"],
    );
}

#[tokio::test]
async fn stdin_that_was_read_ahead_arrives_whole_when_the_command_reads_at_last() {
    let fleet = Fleet::new().await;
    let upload = sequence(1..=MANY).into_bytes();
    let Exec { mut input, mut output } = fleet.exec(Protocol::Spdy, &["sh", "-c", "sleep 15; cat"]).await;
    let sending = async {
        for frame in upload.chunks(32 << 10) {
            input.write(frame).await.unwrap();
        }
        input.close().await.unwrap();
    };
    let reading_ahead = fleet.metric_becomes("spool_bytes ", |bytes| bytes > 1 << 20);
    assert_whole(&tokio::join!(output.finish(), sending, reading_ahead).0.unwrap());
}
