//! This file runs a kubeconfig's exec plugin. kube could do that, but it would run the plugin with
//! no timeout, run it twice for each client, and quote its output in errors.

use std::{collections::BTreeMap, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use kube::config::{AuthInfo, ExecConfig};
use serde::Deserialize;
use serde_json::json;

use crate::host::exec::{
    runner::Runner,
    supervisor::{End, Request},
};

/// This is shorter than the timeout of an API call, so that a plugin that hangs is reported as a
/// plugin failure.
const TIMEOUT: Duration = Duration::from_secs(12);

/// This error never quotes the plugin's output, which may contain a credential.
#[derive(Debug, thiserror::Error)]
#[error("its exec plugin {command:?} {fault}: run that on the node to see why")]
pub struct PluginError {
    command: String,
    fault: String,
}

#[derive(Deserialize)]
struct ExecCredential {
    status: Status,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Status {
    expiration_timestamp: Option<Time>,
    token: Option<String>,
    client_certificate_data: Option<String>,
    client_key_data: Option<String>,
}

/// Runs the user's exec plugin, and replaces the plugin in `user` with the credential that it
/// printed. Returns the time when the credential expires.
pub async fn resolve(
    user: &mut AuthInfo,
    environment: &BTreeMap<String, String>,
) -> Result<Option<Timestamp>, PluginError> {
    let Some(plugin) = user.exec.take() else {
        return Ok(None);
    };
    let command = plugin.command.clone().unwrap_or_default();
    let runner = Runner::unisolated(environment_for(&plugin, environment.clone()));
    let request = Request {
        program: command.clone().into(),
        arguments: plugin.args.unwrap_or_default(),
        timeout: TIMEOUT,
        ..Request::default()
    };
    let outcome = runner.run(request).await;
    let fault = match outcome.end {
        End::Exited(0) => match apply_credential(&outcome.stdout, user) {
            Some(expiry) => return Ok(expiry),
            None => "printed no ExecCredential".to_owned(),
        },
        End::Exited(code) => format!("ended with exit code {code}"),
        End::Signalled(signal) => format!("ended with signal {signal}"),
        End::NotStarted { message, .. } => format!("could not be started ({message})"),
        End::TimedOut | End::NeverMounted | End::Overlapped => {
            format!("did not finish in {} s and was killed", TIMEOUT.as_secs())
        }
    };
    Err(PluginError { command, fault })
}

fn environment_for(
    plugin: &ExecConfig,
    mut environment: BTreeMap<String, String>,
) -> BTreeMap<String, String> {
    let own = plugin.env.iter().flatten();
    environment.extend(
        own.filter_map(|entry| entry.get("name").cloned().zip(entry.get("value").cloned())),
    );
    let mut spec = json!({"interactive": false});
    if plugin.provide_cluster_info {
        spec["cluster"] = json!(plugin.cluster);
    }
    let request = json!({"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec});
    environment.insert("KUBERNETES_EXEC_INFO".to_owned(), request.to_string());
    environment
}

/// Copies the credential from the plugin's output into `user` and returns its expiry, or `None` if
/// the output has no credential. The output may be YAML or JSON, because client-go accepts both.
fn apply_credential(output: &str, user: &mut AuthInfo) -> Option<Option<Timestamp>> {
    let status = serde_saphyr::from_str::<ExecCredential>(output)
        .ok()?
        .status;
    let given = |field: Option<String>| field.filter(|text| !text.is_empty());
    let (token, identity) = (
        given(status.token),
        given(status.client_certificate_data).zip(given(status.client_key_data)),
    );
    if token.is_none() && identity.is_none() {
        return None;
    }
    user.token = token.map(Into::into);
    if let Some((certificate, key)) = identity {
        user.client_certificate_data = Some(BASE64_STANDARD.encode(certificate));
        user.client_key_data = Some(BASE64_STANDARD.encode(key).into());
    }
    Some(status.expiration_timestamp.map(|time| time.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_credential_is_a_token_or_a_certificate_with_its_key() {
        let read = |output: &str| {
            let mut user = AuthInfo::default();
            let expiry = apply_credential(output, &mut user)?.map(|time| time.as_second());
            Some((user.token.is_some(), user.client_certificate_data, expiry))
        };
        let token = r#"{"status": {"token": "t", "expirationTimestamp": "1970-01-01T00:01:00Z"}}"#;
        assert_eq!(read(token), Some((true, None, Some(60))));
        let certificate =
            "status:\n  token: ''\n  clientCertificateData: pem\n  clientKeyData: key";
        assert_eq!(read(certificate), Some((false, Some("cGVt".into()), None)));
        for output in [
            "",
            "{}",
            r#"{"status": {"clientCertificateData": "pem"}}"#,
            "warning: old",
        ] {
            assert_eq!(read(output), None, "{output}");
        }
    }

    #[test]
    fn plugin_env_overrides_the_kubelet_env() {
        let plugin =
            json!({"apiVersion": "v", "command": "c", "env": [{"name": "A", "value": "own"}]});
        let kubelets = ["A", "B"].map(|name| (name.to_owned(), "kubelet's".to_owned()));
        let found = environment_for(&serde_json::from_value(plugin).unwrap(), kubelets.into());
        assert_eq!((&*found["A"], &*found["B"]), ("own", "kubelet's"));
        assert_eq!(
            found["KUBERNETES_EXEC_INFO"]
                .parse::<serde_json::Value>()
                .unwrap(),
            json!({"apiVersion": "v", "kind": "ExecCredential", "spec": {"interactive": false}})
        );
    }
}
