//! Whether the gateway's account has the rights in `deploy/rbac.yaml`.

use futures::future::try_join_all;
use k8s_openapi::api::authorization::v1::{ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec};
use kube::Api;
use kube::api::PostParams;

use crate::cluster::{ApiError, Cluster, call};

/// Verb, API group, resource, and the object as `NAMESPACE/NAME`, where `~` is KubeEdge's namespace.
const NEEDED: [(&str, &str, &str, &str); 12] = [
    ("watch", "", "nodes", "/"),
    ("watch", "", "services", "/"),
    ("watch", "discovery.k8s.io", "endpointslices", "default/kubernetes"),
    ("watch", "", "configmaps", "~/tunnelport"),
    ("watch", "", "configmaps", "kube-system/extension-apiserver-authentication"),
    ("watch", "", "secrets", "~/casecret"),
    ("patch", "", "nodes/status", "/"),
    ("get", "", "pods", "/"),
    ("create", "authentication.k8s.io", "tokenreviews", "/"),
    ("create", "authorization.k8s.io", "subjectaccessreviews", "/"),
    ("create", "certificates.k8s.io", "certificatesigningrequests", "/"),
    ("get", "certificates.k8s.io", "certificatesigningrequests", "/"),
];

pub async fn missing(cluster: &Cluster, user: &str) -> Result<Vec<String>, ApiError> {
    let api = Api::<SubjectAccessReview>::all(cluster.client.clone());
    let mut groups = vec!["system:authenticated".to_owned()];
    if let ["system", "serviceaccount", namespace, _] = user.split(':').collect::<Vec<_>>()[..] {
        groups.extend(["system:serviceaccounts".into(), format!("system:serviceaccounts:{namespace}")]);
    }
    let lacks = async |(verb, group, path, object): (&str, &str, &str, &str)| {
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
    Ok(try_join_all(NEEDED.map(lacks)).await?.into_iter().flatten().collect())
}
