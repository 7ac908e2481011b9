//! CAs that change while the gateway runs.

use edgegate::internals::{Caller, Dialler, Protocol, TestCa};
use serde_json::json;

use crate::fixture::{A, Fleet};
use crate::support::eventually;

#[tokio::test]
async fn every_ca_can_be_replaced_while_streams_go_on() {
    let fleet = Fleet::with(json!({ "limits": { "requestHead": "1h" } })).await;
    let mut shell = fleet.exec(Protocol::Spdy, &["head", "-c", "2"]).await;
    let mut pooled = fleet.caller().connect(A).await.unwrap();
    assert_eq!(pooled.get("/healthz", &[]).await.unwrap().status, 200);

    let [server, client, edge] = ["server-ca", "client-ca", "edge-ca"].map(|name| {
        let ca = TestCa::new(&format!("new-{name}")).unwrap();
        fleet.setup.write_identity(name, &ca.identity).unwrap();
        ca
    });
    let caller =
        Caller::new(fleet.kubelet, &server.identity.certificate, Some(&client.client("system:apiserver").unwrap()))
            .unwrap();
    let is_served = async || caller.get(A, "/healthz").await.ok().filter(|page| page.status == 200);
    eventually("the new issuer and client CA", is_served).await;
    let dialler = Dialler::new(fleet.tunnel, "edge-b", &edge.client("system:node:edge-b").unwrap()).unwrap();
    eventually("the new tunnel CA", async || dialler.dial().await.ok()).await;

    assert_eq!(pooled.get("/healthz", &[]).await.unwrap().status, 401, "a connection does not outlive its CA");
    assert!(fleet.setup.dialler(fleet.tunnel, "edge-c").unwrap().dial().await.is_err());
    shell.input.write(b"hi").await.unwrap();
    assert_eq!(shell.finish().await.unwrap().stdout, b"hi");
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
