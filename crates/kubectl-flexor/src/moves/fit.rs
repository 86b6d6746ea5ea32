//! Says whether pods could run on a node. It checks the scheduler's rules that people set most often. If another rule keeps a pod
//! out, its move goes back by itself.

use std::collections::{BTreeMap, BTreeSet};

use flexor_api::{Amount, Selector, node_matches};
use k8s_openapi::api::core::v1::{
    Container, Node, NodeSelector, Pod, PodAffinityTerm, PodSpec, Taint, Toleration,
};
use kube::ResourceExt;

use crate::pods;

/// Why a node is not suitable.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Misfit {
    #[error("it is not Ready")]
    NotReady,
    #[error("it is cordoned")]
    Cordoned,
    #[error("it has the taint {0}")]
    Taint(String),
    #[error("it does not have the driver {0}")]
    NoDriver(String),
    #[error("the class {0} has no room there")]
    NoRoom(String),
    #[error("the volume's folder would lie in that of {0} there")]
    Inside(String),
    #[error("the allowedTopologies of the class {0} leave it out")]
    Topology(String),
    #[error("the claim {0} of the same pod cannot be used there")]
    OtherClaim(String),
    #[error("the nodeSelector or the node affinity of the pod {0} leaves it out")]
    Selector(String),
    #[error("the pod affinity or anti-affinity of the pod {0} leaves it out")]
    Neighbours(String),
    #[error("it has too little {0} for the pods' requests")]
    Resource(String),
}

/// What a set of pods asks of their common node.
pub struct Needs<'a> {
    pods: &'a [Pod],
    /// For each pod, the labels that its node must not have, and sets of which it must have one.
    domains: Vec<(Domains, Vec<Domains>)>,
    /// What the other pods request, by node and resource.
    taken: BTreeMap<(&'a str, &'a str), i64>,
}

type Domains = BTreeSet<(String, String)>;

pub fn selects(selector: &NodeSelector, node: &Node) -> bool {
    selector.node_selector_terms.iter().any(|term| {
        let [expressions, fields] = [&term.match_expressions, &term.match_fields]
            .map(|own| own.as_deref().unwrap_or_default());
        node_matches(expressions, fields, &node.metadata)
    })
}

impl<'a> Needs<'a> {
    pub fn of(own: &'a [Pod], all: &'a [Pod], nodes: &[Node]) -> Self {
        let is_other = |pod: &&Pod| !own.iter().any(|own| is_same(own, pod));
        let others = Vec::from_iter(
            all.iter()
                .filter(is_other)
                .filter_map(|pod| Some((pod, pods::node_of(pod)?))),
        );
        let labels = BTreeMap::from_iter(nodes.iter().map(|own| (own.name_any(), own.labels())));
        let domain = |term: &PodAffinityTerm, node: &str| {
            Some((
                term.topology_key.clone(),
                labels.get(node)?.get(&term.topology_key)?.clone(),
            ))
        };
        let domains = own.iter().map(|pod| {
            let near = |term| {
                let matches = matcher(pod, term);
                Domains::from_iter(
                    others
                        .iter()
                        .filter(|(other, _)| matches(other))
                        .filter_map(|(_, node)| domain(term, node)),
                )
            };
            let refusing = others.iter().flat_map(|(other, node)| {
                repelling(other)
                    .filter(|term| matcher(other, term)(pod))
                    .filter_map(|term| domain(term, node))
            });
            let forbidden = repelling(pod).flat_map(near).chain(refusing).collect();
            // A pod that needs only its own kind may be the first of it anywhere.
            let wanted = attracting(pod)
                .map(|term| (term, near(term)))
                .filter(|(term, found)| !found.is_empty() || !own.iter().any(matcher(pod, term)));
            (forbidden, wanted.map(|(_, found)| found).collect())
        });
        let mut taken = BTreeMap::<_, i64>::new();
        for (pod, node) in &others {
            for (resource, amount) in requests(pod) {
                let sum = taken.entry((*node, resource)).or_default();
                *sum = sum.saturating_add(amount);
            }
        }
        Self {
            pods: own,
            domains: domains.collect(),
            taken,
        }
    }

    /// With no pod, the node must suit one that asks for nothing.
    pub fn check(&self, node: &Node) -> Result<(), Misfit> {
        let (name, spec) = (node.name_any(), node.spec.clone().unwrap_or_default());
        let has = |(key, value): &(String, String)| node.labels().get(key) == Some(value);
        if spec.unschedulable == Some(true) {
            return Err(Misfit::Cordoned);
        }
        let is_accepted = |taint: &&Taint| {
            taint.effect == "PreferNoSchedule"
                || !self.pods.is_empty()
                    && self.specs().all(|own| {
                        own.tolerations
                            .iter()
                            .flatten()
                            .any(|own| tolerates(own, taint))
                    })
        };
        if let Some(taint) = spec.taints.iter().flatten().find(|own| !is_accepted(own)) {
            return Err(Misfit::Taint(taint.key.clone()));
        }
        for ((pod, spec), (forbidden, wanted)) in
            self.pods.iter().zip(self.specs()).zip(&self.domains)
        {
            let affinity = (spec.affinity.as_ref()).and_then(|own| {
                own.node_affinity
                    .as_ref()?
                    .required_during_scheduling_ignored_during_execution
                    .as_ref()
            });
            let has_labels = spec
                .node_selector
                .iter()
                .flatten()
                .all(|(key, value)| node.labels().get(key) == Some(value));
            if !has_labels || affinity.is_some_and(|own| !selects(own, node)) {
                return Err(Misfit::Selector(pod.name_any()));
            } else if forbidden.iter().any(has) || wanted.iter().any(|own| !own.iter().any(has)) {
                return Err(Misfit::Neighbours(pod.name_any()));
            }
        }
        let mut sums = BTreeMap::new();
        for (resource, amount) in self.pods.iter().flat_map(requests) {
            let sum = sums
                .entry(resource)
                .or_insert_with(|| self.taken.get(&(&*name, resource)).copied().unwrap_or(0));
            *sum = sum.saturating_add(amount);
            let limit = (node.status.as_ref())
                .and_then(|own| own.allocatable.as_ref()?.get(resource)?.0.parse().ok());
            if amount > 0 && *sum > limit.map_or(0, Amount::millis) {
                return Err(Misfit::Resource(resource.to_owned()));
            }
        }
        Ok(())
    }

    fn specs(&self) -> impl Iterator<Item = &PodSpec> {
        self.pods.iter().flat_map(|own| &own.spec)
    }
}

pub fn is_same(a: &Pod, b: &Pod) -> bool {
    let key = |own: &Pod| (own.metadata.uid.clone(), own.namespace());
    a.metadata.name == b.metadata.name && key(a) == key(b)
}

fn tolerates(own: &Toleration, taint: &Taint) -> bool {
    let is_any_or = |given: &Option<String>, value: &str| {
        given
            .as_deref()
            .is_none_or(|own| own.is_empty() || own == value)
    };
    let [given, value] = [&own.value, &taint.value].map(|own| own.as_deref().unwrap_or_default());
    is_any_or(&own.effect, &taint.effect)
        && is_any_or(&own.key, &taint.key)
        && (own.operator.as_deref() == Some("Exists") || given == value)
}

fn repelling(pod: &Pod) -> impl Iterator<Item = &PodAffinityTerm> {
    let own = pod
        .spec
        .as_ref()
        .and_then(|own| own.affinity.as_ref()?.pod_anti_affinity.as_ref());
    own.into_iter()
        .flat_map(|own| &own.required_during_scheduling_ignored_during_execution)
        .flatten()
}

fn attracting(pod: &Pod) -> impl Iterator<Item = &PodAffinityTerm> {
    let own = pod
        .spec
        .as_ref()
        .and_then(|own| own.affinity.as_ref()?.pod_affinity.as_ref());
    own.into_iter()
        .flat_map(|own| &own.required_during_scheduling_ignored_during_execution)
        .flatten()
}

/// Tells whether a term of this pod means another pod. Any `namespaceSelector` counts as every namespace.
fn matcher<'a>(pod: &'a Pod, term: &'a PodAffinityTerm) -> impl Fn(&Pod) -> bool + 'a {
    let selector = serde_json::from_value::<Selector>(serde_json::json!(term.label_selector)).ok();
    move |other| {
        let is_in_scope = match term.namespaces.as_deref().unwrap_or_default() {
            _ if term.namespace_selector.is_some() => true,
            [] => pod.metadata.namespace == other.metadata.namespace,
            listed => other
                .metadata
                .namespace
                .as_ref()
                .is_some_and(|own| listed.contains(own)),
        };
        is_in_scope
            && selector
                .as_ref()
                .is_some_and(|own| own.matches(other.labels()))
    }
}

/// In thousandths. A pod of a stopped workload takes nothing yet.
fn requests(pod: &Pod) -> BTreeMap<&str, i64> {
    fn of(container: &Container) -> impl Iterator<Item = (&str, i64)> {
        let all = container
            .resources
            .iter()
            .flat_map(|own| &own.requests)
            .flatten();
        all.map(|(name, amount)| (&**name, amount.0.parse().map_or(0, Amount::millis)))
    }
    let Some(spec) = pod.spec.as_ref().filter(|_| pod.metadata.uid.is_some()) else {
        return BTreeMap::new();
    };
    let (sidecars, first): (Vec<_>, Vec<_>) = spec
        .init_containers
        .iter()
        .flatten()
        .partition(|own| own.restart_policy.is_some());
    let mut all = BTreeMap::from([("pods", 1000_i64)]);
    for (name, amount) in spec.containers.iter().chain(sidecars).flat_map(of) {
        all.entry(name)
            .and_modify(|own| *own = own.saturating_add(amount))
            .or_insert(amount);
    }
    for (name, amount) in first.into_iter().flat_map(of) {
        all.entry(name)
            .and_modify(|own| *own = amount.max(*own))
            .or_insert(amount);
    }
    all
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn pod(name: &str, mut spec: Value) -> Pod {
        spec["containers"] = json!([{"name": "main", "resources": {"requests": {"cpu": spec["cpu"].as_str().unwrap_or("0")}}}]);
        let metadata =
            json!({"name": name, "uid": name, "namespace": "shop", "labels": {"app": name}});
        from_value(json!({"metadata": metadata, "spec": spec})).unwrap()
    }

    fn affinity(kind: &str, app: &str) -> Value {
        let term = json!({"topologyKey": "zone", "labelSelector": {"matchLabels": {"app": app}}});
        json!({kind: {"requiredDuringSchedulingIgnoredDuringExecution": [term]}})
    }

    #[test]
    fn a_node_suits_a_pod_as_it_does_for_the_scheduler() {
        let node = |name: &str, spec: &Value| -> Node {
            let status = json!({"allocatable": {"cpu": "2", "pods": "9"}});
            from_value(json!({"metadata": {"name": name, "labels": {"zone": "a"}}, "spec": spec, "status": status})).unwrap()
        };
        let others = [
            pod("cache", json!({"nodeName": "new", "cpu": "1500m"})),
            pod(
                "shy",
                json!({"nodeName": "near", "affinity": affinity("podAntiAffinity", "loud")}),
            ),
        ];
        let (plain, tainted) = (
            json!({}),
            json!({"taints": [{"key": "db", "value": "1", "effect": "NoSchedule"}]}),
        );
        let in_zone = |zone| json!({"matchExpressions": [{"key": "zone", "operator": "In", "values": [zone]}]});
        let required = |terms| json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}});
        for (name, spec, node_spec, expected) in [
            (
                "db",
                json!({"cpu": "500m", "nodeSelector": {"zone": "a"}}),
                &plain,
                "",
            ),
            ("db", json!({"cpu": "501m"}), &plain, "too little cpu"),
            (
                "db",
                json!({"nodeSelector": {"zone": "b"}}),
                &plain,
                "nodeSelector",
            ),
            (
                "db",
                json!({"affinity": required(json!([in_zone("b")]))}),
                &plain,
                "node affinity",
            ),
            (
                "db",
                json!({"affinity": required(json!([in_zone("b"), in_zone("a")]))}),
                &plain,
                "",
            ),
            ("db", json!({}), &json!({"unschedulable": true}), "cordoned"),
            (
                "db",
                json!({"tolerations": [{"key": "db", "value": "2"}]}),
                &tainted,
                "the taint db",
            ),
            (
                "db",
                json!({"tolerations": [{"key": "db", "value": "1"}]}),
                &tainted,
                "",
            ),
            (
                "db",
                json!({"tolerations": [{"operator": "Exists"}]}),
                &tainted,
                "",
            ),
            (
                "db",
                json!({"affinity": affinity("podAntiAffinity", "cache")}),
                &plain,
                "anti-affinity",
            ),
            (
                "db",
                json!({"nodeName": "near", "affinity": affinity("podAntiAffinity", "db")}),
                &plain,
                "",
            ),
            (
                "db",
                json!({"affinity": affinity("podAffinity", "cache")}),
                &plain,
                "",
            ),
            (
                "db",
                json!({"affinity": affinity("podAffinity", "db")}),
                &plain,
                "",
            ),
            (
                "db",
                json!({"affinity": affinity("podAffinity", "absent")}),
                &plain,
                "pod affinity",
            ),
            ("loud", json!({}), &plain, "anti-affinity"),
        ] {
            let (own, nodes) = (
                [pod(name, spec.clone())],
                [node("new", node_spec), node("near", &plain)],
            );
            let all = [&others[..], &own].concat();
            let cause = Needs::of(&own, &all, &nodes)
                .check(&nodes[0])
                .err()
                .map_or(String::new(), |own| own.to_string());
            assert!(
                cause.contains(expected) && cause.is_empty() == expected.is_empty(),
                "{spec}: {cause}"
            );
        }
    }
}
