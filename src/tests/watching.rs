//! Why Flexor has a watch of its own, and that the mock API server is as strict as a real one where Flexor relies on it.

use std::time::Duration;

use futures::StreamExt;
use k8s_openapi::api::core::v1::PersistentVolume;
use kube::{
    Api, ResourceExt,
    api::{DeleteParams, Patch, PatchParams, Preconditions},
    runtime::watcher,
};
use serde_json::json;

use super::mock_api::MockApi;
use crate::cluster::informer::{self, Change};

#[tokio::test(start_paused = true)]
async fn after_a_restore_of_etcd_kubes_watcher_stays_silent_and_flexors_lists_again() {
    let mock = MockApi::default();
    mock.apply("flexdrivers/kept", json!({"spec": {"driver": "a/b"}}));
    let backup = mock.back_up();
    mock.apply("flexdrivers/lost", json!({"spec": {"driver": "a/b"}}));
    let api = Api::<flexor_api::FlexDriver>::all(mock.client());
    let (sender, mut lists) = tokio::sync::mpsc::unbounded_channel();
    tokio::spawn(informer::run(api.clone(), informer::all(), move |change| {
        if let Change::Listed(drivers) = change {
            sender.send(drivers.len()).unwrap();
        }
    }));
    let mut kubes = watcher(api, informer::all()).boxed();
    // The clock is paused, so this returns when nothing more can happen.
    let mut count_lists = async || {
        let events = kubes
            .by_ref()
            .take_until(tokio::time::sleep(Duration::from_secs(60)));
        events
            .filter(|event| std::future::ready(matches!(event, Ok(watcher::Event::InitDone))))
            .count()
            .await
    };
    assert_eq!((count_lists().await, lists.recv().await), (1, Some(2)));

    mock.restore(backup);
    mock.restart();
    assert_eq!((count_lists().await, lists.recv().await), (0, Some(1)));
}

#[tokio::test]
async fn the_mock_honours_preconditions_and_the_status_subresource() {
    let mock = MockApi::default();
    mock.apply(
        "persistentvolumes/a",
        json!({"spec": {"storageClassName": "old"}, "status": {"phase": "Old"}}),
    );
    let (api, parameters) = (
        Api::<PersistentVolume>::all(mock.client()),
        PatchParams::default(),
    );
    let both = |text: &str| {
        Patch::Merge(json!({"spec": {"storageClassName": text}, "status": {"phase": text}}))
    };
    api.patch("a", &parameters, &both("main")).await.unwrap();
    assert_eq!(mock.get("persistentvolumes/a")["status"]["phase"], "Old");
    let volume = api
        .patch_status("a", &parameters, &both("status"))
        .await
        .unwrap();
    assert_eq!(
        [
            &json!(volume)["spec"]["storageClassName"],
            &json!(volume)["status"]["phase"]
        ],
        ["main", "status"]
    );

    let only = |uid, resource_version| {
        DeleteParams::default().preconditions(Preconditions {
            uid,
            resource_version,
        })
    };
    for wrong in [
        only(Some("other".into()), None),
        only(volume.uid(), Some("1".into())),
    ] {
        assert!(
            matches!(api.delete("a", &wrong).await, Err(kube::Error::Api(status)) if status.code == 409)
        );
    }
    api.delete("a", &only(volume.uid(), volume.resource_version()))
        .await
        .unwrap();
}
