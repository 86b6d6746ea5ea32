//! The rules that involve several fields of a FlexDriver's spec. The API server checks them as CEL.
//! `flexor check` has no API server, so each rule is a function too.

use crate::{DeletionPolicy, FlexDriverSpec, KubeletPlugin, Verb};

pub struct Rule {
    pub cel: String,
    pub message: String,
    holds: Box<dyn Fn(&FlexDriverSpec) -> bool>,
}

const HAS_SOURCE: &str = "(has(self.source.script) || has(self.source.configMap) || has(self.source.http) \
                          || has(self.source.image) || has(self.source.preinstalled))";

fn rule(cel: String, holds: impl Fn(&FlexDriverSpec) -> bool + 'static, message: &str) -> Rule {
    Rule {
        cel,
        holds: Box::new(holds),
        message: message.to_owned(),
    }
}

pub fn rules() -> Vec<Rule> {
    let has = |verb: Verb| format!("(has(self.commands) && '{}' in self.commands)", verb.name());
    let (mount, attach) = (has(Verb::Mount), has(Verb::Attach));
    let plugin_is = |value| format!("(has(self.kubeletPlugin) && self.kubeletPlugin == '{value}')");
    let (supervised, no_plugin) = (plugin_is("Supervised"), plugin_is("None"));
    let names = |verbs: &[Verb]| Vec::from_iter(verbs.iter().map(|verb| verb.name()));
    let (verbs, beside_a_source) = (names(Verb::ALL), names(&Verb::beside_a_source()));
    let needs = Verb::ALL.iter().filter_map(|&verb| {
        let (needed, message) = verb.need()?;
        Some(rule(
            format!("!{} || {}", has(verb), has(needed)),
            move |spec| !spec.commands.has(verb) || spec.commands.has(needed),
            message,
        ))
    });
    let others = [
        rule(
            "!has(self.files) || self.files.all(file, !('/' + self.driver).endsWith('/' + file.name))".into(),
            |spec| spec.files.iter().all(|file| spec.driver.rsplit('/').next() != Some(&file.name)),
            "a file cannot have the driver's own name: rename it",
        ),
        rule(
            format!("!has(self.source.preinstalled) || !{supervised} && !has(self.root)"),
            |spec| {
                spec.source.preinstalled.is_none()
                    || spec.plugin_in_effect() != KubeletPlugin::Supervised && spec.root.is_none()
            },
            "a preinstalled driver cannot be Supervised or have a root, since its file is never touched: give it a \
             source, with existingFile: Replace",
        ),
        rule(
            format!("!has(self.commands) || self.commands.all(verb, verb in {verbs:?})"),
            |spec| spec.commands.has_only(Verb::ALL),
            &format!("commands has an unknown verb: the verbs are {}", verbs.join(", ")),
        ),
        rule(
            format!("{HAS_SOURCE} || {mount} || {attach}"),
            |spec| spec.has_source() || spec.commands.are_a_driver(),
            "write commands.mount or commands.attach; or in source, set exactly one of script, configMap, http, image \
             and preinstalled",
        ),
        rule(
            format!("!{HAS_SOURCE} || !has(self.commands) || self.commands.all(verb, verb in {beside_a_source:?})"),
            |spec| !spec.has_source() || spec.commands.has_only(&Verb::beside_a_source()),
            &format!(
                "commands such as mount cannot stand beside a source, since that FlexVolume driver gets these calls \
                 itself: keep only {}, or remove the source",
                beside_a_source.join(", ")
            ),
        ),
        rule(
            format!("!{attach} || !{supervised}"),
            |spec| !spec.commands.has(Verb::Attach) || spec.plugin_in_effect() != KubeletPlugin::Supervised,
            "a driver with commands.attach cannot be Supervised, since nothing would attach a native volume: remove \
             kubeletPlugin, and use the driver through flex.flexor.dev",
        ),
        rule(
            format!(
                "self.deletionPolicy != 'Retain' || {no_plugin} \
                 || ({HAS_SOURCE} ? !has(self.root) : !{supervised})"
            ),
            |spec| {
                spec.deletion_policy != DeletionPolicy::Retain
                    || spec.plugin_in_effect() == KubeletPlugin::None
                    || spec.has_source() && spec.root.is_none()
            },
            "deletionPolicy: Retain leaves the driver to the kubelet, which cannot run commands or a root without \
             Flexor: use Delete",
        ),
    ];
    others.into_iter().chain(needs).collect()
}

impl FlexDriverSpec {
    /// Returns the message of the first rule that the spec breaks.
    pub fn broken_rule(&self) -> Option<String> {
        let mut rules = rules().into_iter();
        rules
            .find(|rule| !(rule.holds)(self))
            .map(|rule| rule.message)
    }
}
