//! Judges the facts. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};

use flexor_api::{
    AGENT_UNREACHABLE, DRIVER_ATTRIBUTE, FLEX_CSI_DRIVER, FlexDriver, LIVE_CSI_DRIVER,
    MOUNT_CSI_DRIVER, REQUIRED_COMMAND_MISSING, VOLUMES_HEALTHY, owner_of,
};
use k8s_openapi::{
    api::core::v1::{Container, PodTemplateSpec},
    jiff::SignedDuration,
};
use kube::ResourceExt;

use super::{
    facts::{CONFINEMENT, Facts},
    report::Findings,
};

/// The kubelet stops waiting for an attachment after this time.
const SLOW_ATTACHMENT: SignedDuration = SignedDuration::from_mins(2);
/// A leader renews its Lease every few seconds. The rest allows for this machine's clock.
const OLD_LEASE: SignedDuration = SignedDuration::from_mins(1);
const REINSTALL: &str = "Apply Flexor's manifests again, or run helm upgrade";

type Check = fn(&Facts, &mut Findings);

pub const CHECKS: [(&str, Check); 9] = [
    ("install", install),
    ("versions", versions),
    ("nodes", nodes),
    ("policies", policies),
    ("drivers", drivers),
    ("classes", classes),
    ("attachments", attachments),
    ("volumes", volumes),
    ("data", super::data::check),
];

fn container(template: &PodTemplateSpec) -> Option<&Container> {
    template.spec.as_ref()?.containers.first()
}

fn agent_container(facts: &Facts) -> Option<&Container> {
    container(&facts.agents.as_ref()?.spec.as_ref()?.template)
}

/// Returns the CSI drivers that the agents are set to serve.
fn served(facts: &Facts) -> &'static [&'static str] {
    let agent = agent_container(facts).cloned().unwrap_or_default();
    let flags = agent.args.unwrap_or_default().join("=");
    let variable = agent
        .env
        .into_iter()
        .flatten()
        .find(|own| own.name == "FLEXOR_SERVE");
    let is_only = |kind| {
        flags.contains(&format!("--serve={kind}"))
            || variable
                .as_ref()
                .is_some_and(|own| own.value.as_deref() == Some(kind))
    };
    match (is_only("flex"), is_only("live")) {
        (true, _) => &[FLEX_CSI_DRIVER, MOUNT_CSI_DRIVER],
        (_, true) => &[LIVE_CSI_DRIVER],
        _ => &[FLEX_CSI_DRIVER, MOUNT_CSI_DRIVER, LIVE_CSI_DRIVER],
    }
}

fn install(facts: &Facts, found: &mut Findings) {
    let see_pods = format!("See kubectl get pods,events -n {} -o wide", facts.namespace);
    match facts
        .agents
        .as_ref()
        .map(|own| own.status.clone().unwrap_or_default())
    {
        None => found.error("daemonset/flexor-agent", "It is missing", REINSTALL),
        Some(status) if status.number_ready < status.desired_number_scheduled.max(1) => {
            let problem = format!(
                "{} of {} agents are ready",
                status.number_ready, status.desired_number_scheduled
            );
            found.error("daemonset/flexor-agent", problem, &see_pods);
        }
        Some(_) => {}
    }
    let renewed = facts
        .lease
        .as_ref()
        .and_then(|lease| lease.spec.as_ref()?.renew_time.as_ref());
    if facts.controller.is_none() {
        found.error("deployment/flexor-controller", "It is missing", REINSTALL);
    } else if renewed.is_none_or(|time| facts.now.duration_since(time.0) > OLD_LEASE) {
        found.error(
            "deployment/flexor-controller",
            "No controller leads, so nothing is provisioned, attached or rolled out",
            &see_pods,
        );
    }
    for name in served(facts)
        .iter()
        .filter(|name| facts.csi_drivers.iter().all(|own| own.name_any() != **name))
    {
        found.error(
            format!("csidriver/{name}"),
            "It is missing, so its volumes cannot be mounted",
            REINSTALL,
        );
    }
}

fn versions(facts: &Facts, found: &mut Findings) {
    let own = env!("CARGO_PKG_VERSION");
    let reported = Vec::from_iter(
        facts
            .nodes
            .iter()
            .filter_map(|node| Some((node, &node.status.as_ref()?.agent_version))),
    );
    let versions = BTreeSet::from_iter(reported.iter().map(|(_, version)| &***version));
    if versions.len() > 1 {
        for (node, version) in reported {
            let remedy = format!(
                "Let the upgrade finish: kubectl rollout status -n {} daemonset/flexor-agent",
                facts.namespace
            );
            found.warning(
                format!("node/{}", node.name_any()),
                format!("The agents differ in version, and this is {version}"),
                remedy,
            );
        }
    } else if let Some(version) = versions.first().filter(|version| **version != own) {
        found.warning(
            "kubectl-flexor",
            format!("This plugin is {own}, and the agents are {version}"),
            "Install the plugin of the agents' release",
        );
    }
    let controller =
        (facts.controller.as_ref()).and_then(|own| container(&own.spec.as_ref()?.template));
    if agent_container(facts)
        .zip(controller)
        .is_some_and(|(agent, controller)| agent.image != controller.image)
    {
        found.warning(
            "deployment/flexor-controller",
            "Its image is not that of the agents",
            "Give both the same image",
        );
    }
}

fn nodes(facts: &Facts, found: &mut Findings) {
    let see_agent = format!(
        "See the logs of its agent's pod, in kubectl get pods -n {} -o wide",
        facts.namespace
    );
    let registered = BTreeMap::from_iter(
        facts
            .csi_nodes
            .iter()
            .map(|own| (own.name_any(), &own.spec.drivers)),
    );
    let served = served(facts);
    for node in &facts.nodes {
        let (name, object) = (node.name_any(), format!("node/{}", node.name_any()));
        match node.ready() {
            None => found.warning(
                object,
                "No agent has reported there, so pods on it get no Flexor volumes",
                "If they need some, check the DaemonSet's tolerations and nodeSelector",
            ),
            Some(ready) if !ready.holds("Ready") => found.error(
                object,
                format!("{}: {}", ready.reason, ready.message),
                &see_agent,
            ),
            Some(_) => {
                let is_registered = |driver: &str| {
                    registered
                        .get(&name)
                        .is_some_and(|all| all.iter().any(|own| own.name == driver))
                };
                for driver in served.iter().filter(|driver| !is_registered(driver)) {
                    found.error(&object, format!("The kubelet has not registered {driver}"), "Check the kubelet's root in kubectl get flexnodes -o wide, and restart the agent");
                }
            }
        }
    }
    let is_lost = |name: &str| {
        (facts.nodes.iter()).any(|node| {
            node.name_any() == name
                && node
                    .ready()
                    .is_some_and(|own| own.reason == AGENT_UNREACHABLE)
        })
    };
    for (node, cause) in facts.unanswered.iter().filter(|(node, _)| !is_lost(node)) {
        found.error(
            format!("node/{node}"),
            format!("It gives no list of volumes: {cause}"),
            &see_agent,
        );
    }
}

fn policies(facts: &Facts, found: &mut Findings) {
    if !facts.is_confined {
        found.error(
            format!("validatingadmissionpolicy/{CONFINEMENT}"),
            "It or its binding is missing, so one node can write another's status",
            REINSTALL,
        );
    }
    let is_on =
        |value: &String| ["true", "yes", "on", "1", "enabled"].contains(&&*value.to_lowercase());
    for namespace in facts.namespaces.iter().filter(|own| {
        !facts.has_live_policy && own.labels().get("flexor.dev/live").is_some_and(is_on)
    }) {
        found.warning(format!("namespace/{}", namespace.name_any()), "Its label flexor.dev/live has no effect, since the policy flexor-live is not installed", "Apply the component live or live-v1beta1, or set live.policy in Helm");
    }
}

fn drivers(facts: &Facts, found: &mut Findings) {
    for driver in &facts.drivers {
        let (name, status) = (driver.name_any(), driver.status.clone().unwrap_or_default());
        let (object, remedy) = (
            format!("flexdriver/{name}"),
            format!("See kubectl describe flexdriver {name}"),
        );
        match status.conditions.iter().find(|own| own.kind == "Ready") {
            Some(ready) if ready.holds("Ready") => {}
            // Few nodes have the tools of all the ready-made drivers.
            Some(ready) if ready.reason == REQUIRED_COMMAND_MISSING && !is_used(facts, driver) => found.warning(
                &object,
                format!("{}: {}", ready.reason, ready.message),
                "No class or PersistentVolume names this driver. If no pod does either, you can delete it",
            ),
            Some(ready) if status.conditions.iter().any(|own| own.holds("Degraded")) => {
                let remedy = match status.stable_revision.is_some()
                    && status.stable_revision != status.revision
                {
                    true => format!("Mend its spec, or run kubectl flexor rollout undo {name}"),
                    false => remedy.clone(),
                };
                found.error(
                    &object,
                    format!("{}: {}", ready.reason, ready.message),
                    remedy,
                );
            }
            Some(ready) => found.warning(
                &object,
                format!("{}: {}", ready.reason, ready.message),
                &remedy,
            ),
            None => found.warning(
                &object,
                "It has no status yet",
                "Check that a controller leads",
            ),
        }
        status
            .warnings
            .iter()
            .for_each(|warning| found.warning(&object, warning, &remedy));
    }
}

/// Returns each class and volume with the driver that it names, and whether it is a class.
fn driver_users(facts: &Facts) -> impl Iterator<Item = (String, Option<&str>, bool)> {
    let classes = (facts.storage.classes.iter()).map(|own| {
        (
            format!("storageclass/{}", own.name_any()),
            own.parameters.as_ref(),
            true,
        )
    });
    let volumes = facts.storage.volumes.iter().map(|own| {
        let attributes = own
            .spec
            .as_ref()
            .and_then(|spec| spec.csi.as_ref()?.volume_attributes.as_ref());
        (
            format!("persistentvolume/{}", own.name_any()),
            attributes,
            false,
        )
    });
    classes.chain(volumes).map(|(object, options, is_class)| {
        let name = options.and_then(|options| options.get(DRIVER_ATTRIBUTE));
        (object, name.map(|name| name.trim()), is_class)
    })
}

fn is_used(facts: &Facts, driver: &FlexDriver) -> bool {
    let native = (facts.storage.native_volumes.iter())
        .filter_map(|own| Some(&*own.spec.as_ref()?.flex_volume.as_ref()?.driver));
    (driver_users(facts)
        .filter_map(|(_, name, _)| name)
        .chain(native))
    .any(|name| {
        owner_of(&facts.drivers, name).is_some_and(|own| own.metadata.name == driver.metadata.name)
    })
}

fn classes(facts: &Facts, found: &mut Findings) {
    for (object, name, is_class) in driver_users(facts) {
        let Some(name) = name else {
            found.error(
                object,
                format!("It has no {DRIVER_ATTRIBUTE}"),
                "Create it again, with the driver's vendor/name under that key",
            );
            continue;
        };
        match owner_of(&facts.drivers, name) {
            None => found.error(object, format!("It names the driver {name}, which no FlexDriver has"), "Create that FlexDriver, or write a name from the DRIVER column of kubectl get flexdrivers"),
            Some(driver) if is_class && !driver.spec.commands.has(flexor_api::Verb::Provision) => {
                found.warning(object, format!("Its driver {name} cannot provision, so its claims need static volumes"), "Add the commands provision and delete to that FlexDriver");
            }
            Some(_) => {}
        }
    }
}

fn attachments(facts: &Facts, found: &mut Findings) {
    for attachment in &facts.storage.attachments {
        let (metadata, status) = (
            &attachment.metadata,
            attachment.status.clone().unwrap_or_default(),
        );
        let (verb, since, error) = match &metadata.deletion_timestamp {
            Some(since) => ("detached from", Some(since), status.detach_error),
            None if !status.attached => (
                "attached to",
                metadata.creation_timestamp.as_ref(),
                status.attach_error,
            ),
            None => continue,
        };
        let error = error.and_then(|error| error.message);
        if error.is_some()
            || since.is_some_and(|since| facts.now.duration_since(since.0) > SLOW_ATTACHMENT)
        {
            let (volume, node) = (
                attachment
                    .spec
                    .source
                    .persistent_volume_name
                    .as_deref()
                    .unwrap_or_default(),
                &attachment.spec.node_name,
            );
            let cause =
                error.unwrap_or_else(|| "it has waited for more than two minutes".to_owned());
            let remedy = format!(
                "See kubectl flexor volumes -A --node {node}. If that node is off for good, taint it node.kubernetes.io/out-of-service"
            );
            found.error(
                format!("persistentvolume/{volume}"),
                format!("It is not {verb} {node} yet: {cause}"),
                remedy,
            );
        }
    }
}

fn volumes(facts: &Facts, found: &mut Findings) {
    for node in &facts.nodes {
        let mut conditions = node.status.iter().flat_map(|status| &status.conditions);
        if conditions.any(|own| own.kind == VOLUMES_HEALTHY && own.status == "False") {
            found.warning(
                format!("node/{}", node.name_any()),
                "Some of its volumes are unhealthy",
                "See kubectl flexor volumes -A --state unhealthy",
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use serde::de::DeserializeOwned;
    use serde_json::{Value, json};

    use super::*;

    fn object<K: DeserializeOwned>(name: &str, mut fields: Value) -> K {
        fields["metadata"]["name"] = name.into();
        serde_json::from_value(fields).unwrap()
    }

    fn problems(check: Check, facts: &Facts) -> String {
        let mut found = Findings::default();
        check(facts, &mut found);
        json!(found).to_string()
    }

    #[test]
    fn an_empty_cluster_lacks_each_part_of_the_install() {
        let text = problems(install, &Facts::default()) + &problems(policies, &Facts::default());
        for part in [
            "daemonset/",
            "deployment/",
            FLEX_CSI_DRIVER,
            LIVE_CSI_DRIVER,
            CONFINEMENT,
        ] {
            assert!(text.contains(part), "{part} is not in {text}");
        }
    }

    #[test]
    fn a_ready_node_must_have_registered_what_the_agents_serve_and_have_their_version() {
        let ready = json!({"type": "Ready", "status": "True", "reason": "", "message": "", "lastTransitionTime": "2026-01-01T00:00:00Z"});
        let node = |name, version| {
            let status = json!({"agentVersion": version, "kubelet": {"rootDir": "", "pluginDir": ""}, "driverIsolation": "", "readyDrivers": "", "conditions": [ready]});
            object(name, json!({"spec": {}, "status": status}))
        };
        let agent = json!({"name": "agent", "env": [{"name": "FLEXOR_SERVE", "value": "live"}]});
        let facts = Facts {
            agents: Some(object(
                "flexor-agent",
                json!({"spec": {"template": {"spec": {"containers": [agent]}}}}),
            )),
            nodes: vec![node("good", "1"), node("bad", "2")],
            csi_nodes: vec![object(
                "good",
                json!({"spec": {"drivers": [{"name": LIVE_CSI_DRIVER, "nodeID": "good"}]}}),
            )],
            ..Facts::default()
        };
        let text = problems(nodes, &facts);
        assert!(
            text.contains("node/bad")
                && !text.contains("node/good")
                && !text.contains(FLEX_CSI_DRIVER),
            "{text}"
        );
        assert!(problems(versions, &facts).contains("this is 2"));
    }

    #[test]
    fn an_attachment_is_stuck_after_an_error_or_two_minutes() {
        let mut facts = Facts {
            now: "2026-01-01T00:03:00Z".parse().unwrap(),
            ..Facts::default()
        };
        for (name, time, status) in [
            ("old", "00:00", json!({"attached": false})),
            (
                "failed",
                "02:59",
                json!({"attached": false, "attachError": {"message": "no disk"}}),
            ),
            ("young", "02:00", json!({"attached": false})),
            ("done", "00:00", json!({"attached": true})),
        ] {
            let spec = json!({"nodeName": "node", "source": {"persistentVolumeName": name}});
            let metadata = json!({"creationTimestamp": format!("2026-01-01T00:{time}Z")});
            facts.storage.attachments.push(object(
                name,
                json!({"metadata": metadata, "spec": spec, "status": status}),
            ));
        }
        let text = problems(attachments, &facts);
        assert_eq!(
            ["/old", "/failed", "/young", "/done"].map(|name| text.contains(name)),
            [true, true, false, false]
        );
    }
}
