//! Whether the gateway's account has the rights that its settings call for.

use futures::future::try_join_all;
use k8s_openapi::api::authorization::v1::{ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec};
use kube::Api;
use kube::api::PostParams;

use crate::config::{Approve, Config, IssuerKind};
use crate::kube::{ApiError, Cluster, call};

/// Verb, API group, resource, and the object as `NAMESPACE/NAME`, where `~` is KubeEdge's namespace.
type Right = (&'static str, &'static str, &'static str, &'static str);

const ALWAYS: [Right; 8] = [
    ("watch", "", "nodes", "/"),
    ("watch", "", "services", "/"),
    ("watch", "discovery.k8s.io", "endpointslices", "default/kubernetes"),
    ("patch", "", "nodes/status", "/"),
    ("get", "", "pods", "/"),
    ("list", "", "pods", "/"),
    ("create", "authentication.k8s.io", "tokenreviews", "/"),
    ("create", "authorization.k8s.io", "subjectaccessreviews", "/"),
];

/// Where the settings cannot be seen, the defaults stand in, except that another account may approve.
fn needed(settings: Option<&Config>) -> Vec<Right> {
    const CERTIFICATES: &str = "certificates.k8s.io";
    let defaults = Config::default();
    let Config { cluster, clients, tunnel, issuer, certificates, reach, .. } = settings.unwrap_or(&defaults);
    let asks = issuer.kind == IssuerKind::Csr;
    let approves = asks && settings.is_some() && issuer.approve == Approve::Internal;
    let conditional = [
        (cluster.gateway_service.is_none(), ("watch", "", "configmaps", "~/tunnelport")),
        (cluster.gateway_service.is_some(), ("watch", "discovery.k8s.io", "endpointslices", "~/")),
        (settings.is_some() && cluster.cloudcore_namespace.is_none(), ("list", "", "configmaps", "~/cloudcore")),
        (clients.ca_file.is_none(), ("watch", "", "configmaps", "kube-system/extension-apiserver-authentication")),
        (tunnel.ca_file.is_none(), ("watch", "", "secrets", "~/casecret")),
        (reach.pods, ("watch", "", "pods", "/")),
        (asks, ("create", CERTIFICATES, "certificatesigningrequests", "/")),
        (asks, ("get", CERTIFICATES, "certificatesigningrequests", "/")),
        (asks && certificates.secrets > 0, ("patch", "", "secrets", "~/edgegate-certificates-0")),
        (approves, ("patch", CERTIFICATES, "certificatesigningrequests/approval", "/")),
    ];
    ALWAYS.into_iter().chain(conditional.into_iter().filter_map(|(holds, right)| holds.then_some(right))).collect()
}

pub(super) async fn missing(cluster: &Cluster, user: &str, settings: Option<&Config>) -> Result<Vec<String>, ApiError> {
    let api = Api::<SubjectAccessReview>::all(cluster.client.clone());
    let mut groups = vec!["system:authenticated".to_owned()];
    if let ["system", "serviceaccount", namespace, _] = user.split(':').collect::<Vec<_>>()[..] {
        groups.extend(["system:serviceaccounts".into(), format!("system:serviceaccounts:{namespace}")]);
    }
    let lacks = async |(verb, group, path, object): Right| {
        let (resource, subresource) = path.split_once('/').unwrap_or((path, ""));
        let (namespace, name) = object.split_once('/').unwrap_or_default();
        let attributes = ResourceAttributes {
            verb: Some(verb.into()),
            group: Some(group.into()),
            resource: Some(resource.into()),
            subresource: Some(subresource.into()),
            namespace: Some(namespace.replace('~', &cluster.namespace)),
            name: Some(name.into()),
            ..ResourceAttributes::default()
        };
        let spec = SubjectAccessReviewSpec {
            user: Some(user.into()),
            groups: Some(groups.clone()),
            resource_attributes: Some(attributes),
            ..SubjectAccessReviewSpec::default()
        };
        let review =
            call(api.create(&PostParams::default(), &SubjectAccessReview { spec, ..SubjectAccessReview::default() }))
                .await?;
        Ok::<_, ApiError>(
            (!review.status.is_some_and(|status| status.allowed))
                .then(|| format!("{verb} {path} {name}").trim_end().to_owned()),
        )
    };
    Ok(try_join_all(needed(settings).into_iter().map(lacks)).await?.into_iter().flatten().collect())
}
