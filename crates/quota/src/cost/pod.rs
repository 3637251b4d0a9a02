//! What a pod costs.

use std::collections::HashMap;

use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;
use serde::de::IgnoredAny;
use stallage_api::Amounts;

use super::{Appraisal, Cost, ResourceList, Resources, Unspecified};
use crate::amounts::{add, add_one, among, raise};
use crate::scope::Traits;

const HUGE_PAGES: &str = "hugepages-";
/// Charged as `requests.<name>` and `limits.<name>`; the bare name means the request.
const STANDARD: [&str; 3] = ["cpu", "memory", "ephemeral-storage"];
/// A refusal names no more containers than this.
const MAX_UNSPECIFIED: usize = 100;
/// A quota on one of these obliges every container to give a value.
const MUST_SPECIFY: [(&str, Side, &str); 6] = [
    ("cpu", Side::Requests, "cpu"),
    ("memory", Side::Requests, "memory"),
    ("requests.cpu", Side::Requests, "cpu"),
    ("requests.memory", Side::Requests, "memory"),
    ("limits.cpu", Side::Limits, "cpu"),
    ("limits.memory", Side::Limits, "memory"),
];

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Pod {
    metadata: Metadata,
    spec: Spec,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    deletion_timestamp: Option<Timestamp>,
    deletion_grace_period_seconds: Option<i64>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    containers: Vec<Container>,
    init_containers: Vec<Container>,
    resources: Resources,
    overhead: ResourceList,
    active_deadline_seconds: Option<IgnoredAny>,
    priority_class_name: Option<String>,
    affinity: Affinity,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    name: String,
    resources: Resources,
    restart_policy: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Affinity {
    pod_affinity: Terms,
    pod_anti_affinity: Terms,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Terms {
    #[serde(rename = "requiredDuringSchedulingIgnoredDuringExecution")]
    required: Vec<Term>,
    #[serde(rename = "preferredDuringSchedulingIgnoredDuringExecution")]
    preferred: Vec<WeightedTerm>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WeightedTerm {
    pod_affinity_term: Term,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Term {
    namespaces: Vec<IgnoredAny>,
    namespace_selector: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    phase: String,
    qos_class: String,
    conditions: Vec<Condition>,
    #[serde(rename = "containerStatuses")]
    containers: Vec<ContainerStatus>,
    #[serde(rename = "initContainerStatuses")]
    init_containers: Vec<ContainerStatus>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Condition {
    r#type: String,
    reason: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ContainerStatus {
    name: String,
    resources: Option<Resources>,
    allocated_resources: ResourceList,
}

#[derive(Clone, Copy, PartialEq)]
enum Side {
    Requests,
    Limits,
}

impl Side {
    fn of(self, resources: &Resources) -> &ResourceList {
        match self {
            Self::Requests => &resources.requests,
            Self::Limits => &resources.limits,
        }
    }
}

impl Container {
    /// During a resize, a container holds the larger of what it has and what it asks for, unless that `is_infeasible`.
    fn holds(&self, side: Side, status: Option<&ContainerStatus>, is_infeasible: bool) -> Amounts {
        let mut held = side.of(&self.resources).amounts();
        if let Some(ContainerStatus { resources: Some(actual), allocated_resources, .. }) = status {
            if is_infeasible {
                held.clear();
            }
            raise(&mut held, &side.of(actual).amounts());
            if side == Side::Requests {
                raise(&mut held, &allocated_resources.amounts());
            }
        }
        held
    }
}

impl Pod {
    pub(super) fn appraise(&self, mut cost: Cost, now: Timestamp) -> Appraisal {
        cost.traits = self.traits();
        let (ends, unspecified) = (self.end_of_grace(), self.unspecified());
        if matches!(self.status.phase.as_str(), "Succeeded" | "Failed") || ends.is_some_and(|ends| now > ends)
        {
            return Appraisal { cost: cost.ended(), ends: None, unspecified };
        }
        for (name, amount) in self.total(Side::Requests) {
            let has_bare_name = STANDARD.contains(&name.as_str()) || name.starts_with(HUGE_PAGES);
            let is_extended = name.contains('/') && !name.contains("kubernetes.io/");
            if has_bare_name {
                cost.charge(&name, amount);
            }
            if has_bare_name || is_extended {
                cost.charge(&format!("requests.{name}"), amount);
            }
        }
        for (name, amount) in self.total(Side::Limits) {
            if STANDARD.contains(&name.as_str()) {
                cost.charge(&format!("limits.{name}"), amount);
            }
        }
        Appraisal { cost, ends, unspecified }
    }

    /// The most that the pod needs at any point of its life.
    fn total(&self, side: Side) -> Amounts {
        let statuses = self.status.containers.iter().chain(&self.status.init_containers);
        let statuses: HashMap<&str, _> =
            statuses.rev().map(|status| (status.name.as_str(), status)).collect();
        let is_infeasible = self
            .status
            .conditions
            .iter()
            .any(|it| it.r#type == "PodResizePending" && it.reason == "Infeasible");
        let held_by = |container: &Container| {
            container.holds(side, statuses.get(container.name.as_str()).copied(), is_infeasible)
        };

        let (mut sidecars, mut starting) = (Amounts::new(), Amounts::new());
        for container in &self.spec.init_containers {
            if container.restart_policy == "Always" {
                add(&mut sidecars, &held_by(container));
            } else {
                // Of any other resource it needs what the sidecars do, which the total has anyway.
                let mut step = side.of(&container.resources).amounts();
                let beside = among(&sidecars, &step);
                add(&mut step, &beside);
                raise(&mut starting, &step);
            }
        }
        let mut total = Amounts::new();
        for container in &self.spec.containers {
            add(&mut total, &held_by(container));
        }
        add(&mut total, &sidecars);
        raise(&mut total, &starting);
        total.extend(side.of(&self.spec.resources).amounts());
        for (name, amount) in &self.spec.overhead.0 {
            // Overhead does not put a limit on what had none.
            if side == Side::Requests || total.get(name).is_some_and(|limit| limit.is_positive()) {
                add_one(&mut total, name, *amount);
            }
        }
        total
    }

    fn unspecified(&self) -> Unspecified {
        let mut unspecified = Unspecified::new();
        if [Side::Requests, Side::Limits].iter().any(|side| !side.of(&self.spec.resources).0.is_empty()) {
            return unspecified;
        }
        for container in self.spec.containers.iter().chain(&self.spec.init_containers) {
            for (name, side, resource) in MUST_SPECIFY {
                if side.of(&container.resources).get(resource).is_none() {
                    let containers = unspecified.entry(name).or_default();
                    containers.extend((containers.len() < MAX_UNSPECIFIED).then(|| container.name.clone()));
                }
            }
        }
        unspecified
    }

    fn end_of_grace(&self) -> Option<Timestamp> {
        let grace = SignedDuration::from_secs(self.metadata.deletion_grace_period_seconds?);
        self.metadata.deletion_timestamp?.checked_add(grace).ok()
    }

    fn traits(&self) -> Traits {
        let Affinity { pod_affinity, pod_anti_affinity } = &self.spec.affinity;
        let mut terms = [pod_affinity, pod_anti_affinity].into_iter().flat_map(|terms| {
            terms.required.iter().chain(terms.preferred.iter().map(|term| &term.pod_affinity_term))
        });
        Traits::Pod {
            has_deadline: self.spec.active_deadline_seconds.is_some(),
            // kube-apiserver sets the class before it asks for a review.
            best_effort: self.status.qos_class == "BestEffort",
            reaches_other_namespaces: terms
                .any(|term| !term.namespaces.is_empty() || term.namespace_selector.is_some()),
            priority_class: self.spec.priority_class_name.clone(),
        }
    }
}
