//! CAs that change while the gateway runs.

use edgegate::internals::{Caller, Dialler, Protocol, Received, TestCa};
use serde_json::json;

use crate::fixture::{A, Fleet, assert_contains};
use crate::support::eventually;

#[tokio::test]
async fn every_ca_can_be_replaced_and_a_tunnel_lasts_as_long_as_its_ca() {
    let fleet = Fleet::with(json!({ "limits": { "requestHead": "1h", "tunnelSilence": "1h" } })).await;
    let mut shell = fleet.exec(Protocol::Spdy, &["cat"]).await;
    let mut pooled = fleet.caller().connect(A).await.unwrap();
    assert_eq!(pooled.get("/healthz", &[]).await.unwrap().status, 200);

    let [server, client, edge] = ["server-ca", "client-ca", "edge-ca"].map(|name| {
        let ca = TestCa::new(&format!("new-{name}")).unwrap();
        let mut files = ca.identity.clone();
        if name == "edge-ca" {
            files.certificate += &fleet.setup.edge_ca.identity.certificate;
        }
        fleet.setup.write_identity(name, &files).unwrap();
        ca
    });
    let caller =
        Caller::new(fleet.kubelet, &server.identity.certificate, Some(&client.client("system:apiserver").unwrap()))
            .unwrap();
    let is_served = async || caller.get(A, "/healthz").await.ok().filter(|page| page.status == 200);
    eventually("the new issuer and client CA", is_served).await;
    let dialler = Dialler::new(fleet.tunnel, "edge-b", &edge.client("system:node:edge-b").unwrap()).unwrap();
    let _of_new_ca = eventually("the new tunnel CA", async || dialler.dial().await.ok()).await;

    assert_eq!(pooled.get("/healthz", &[]).await.unwrap().status, 401, "a connection does not outlive its CA");
    shell.input.write(b"hi").await.unwrap();
    assert_eq!(shell.output.next().await.unwrap(), Received::Stdout("hi".into()));

    fleet.setup.write_identity("edge-ca", &edge.identity).unwrap();
    fleet.logs(&["tunnel lost", "edge-a", "no longer trusted"]).await;
    assert_contains(&shell.finish().await.unwrap().exit.unwrap_err(), &["no longer trusted"]);
    assert!(fleet.setup.dialler(fleet.tunnel, "edge-c").unwrap().dial().await.is_err());
    assert_eq!(fleet.metric("tunnels ").await, 1);
}

#[tokio::test]
async fn a_half_written_or_missing_file_leaves_the_old_one_in_force() {
    let fleet = Fleet::new().await;
    let new = TestCa::new("new").unwrap().identity.certificate;
    std::fs::write(fleet.setup.path("server-ca.crt"), &new).unwrap();
    std::fs::write(fleet.setup.path("client-ca.crt"), &new[..200]).unwrap();
    std::fs::remove_file(fleet.setup.path("edge-ca.crt")).unwrap();
    for (setting, cause) in [
        ("issuer.certFile", "belongs to no certificate"),
        ("clients.caFile", "cut short"),
        ("tunnel.caFile", "cannot read"),
    ] {
        fleet.logs(&[setting, cause, "stays in force"]).await;
    }
    fleet.assert_exec_works().await;
    fleet.gateway.edge("edge-b").await;
}
