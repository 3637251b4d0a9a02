//! Changing a Space's metadata, or its owner.

use k8s_openapi::api::core::v1::Namespace;
use serde_json::Value;
use stallage_api::keys;
use stallage_platform::{AccountRecord, Call, NamespaceRecord, Permission, path, random_suffix, revision_of};
use stallage_serving::rest::{WriteOptions, Written};
use stallage_serving::{Caller, Refusal};

use super::create::no_account;
use super::metadata::Metadata;
use super::view::forbidden;
use super::{RESOURCE, SpaceView, shape};
use crate::limit::Arrival;
use crate::topic;
use crate::visibility::Listed;

/// A Space or Namespace, with the labels and annotations that are stored for it.
type Version<'a> = (&'a Value, &'a Metadata);

/// Why a tenant of `account` may not make this change.
pub(super) fn tenant_objection(
    account: &AccountRecord,
    old: Version<'_>,
    new: Version<'_>,
) -> Option<String> {
    if account.spec.suspended {
        return Some(format!(
            "account {} is suspended: ask an administrator to lift spec.suspended",
            account.name
        ));
    }
    // An owner reference lets the garbage collector delete the namespace, and a finalizer keeps it for ever.
    let list =
        |object: &Value, field: &str| object["metadata"][field].as_array().cloned().unwrap_or_default();
    if let Some(field) =
        ["ownerReferences", "finalizers"].into_iter().find(|field| list(old.0, field) != list(new.0, field))
    {
        return Some(format!(
            "only an administrator can change metadata.{field} of a Space: leave it as it is"
        ));
    }
    old.1.objection_to(new.1, &account.spec.space)
}

/// A change that the caller is known to have some right to make.
struct Revising<'a> {
    caller: &'a Caller,
    current: &'a NamespaceRecord,
    /// The owner afterwards, if it exists.
    owner: Option<AccountRecord>,
    moves: bool,
    /// What will be stored. In a server-side apply, it is only what the caller and Stallage have a say in.
    metadata: Metadata,
    warnings: Vec<String>,
}

impl SpaceView {
    pub(super) async fn replace_space(
        &self,
        caller: &Caller,
        shown: &Value,
        mut space: Value,
        options: &WriteOptions,
    ) -> Result<Written, Refusal> {
        let name = shown["metadata"]["name"].as_str().unwrap_or_default();
        let current = self
            .platform
            .read_namespace(name)
            .await?
            .filter(|current| current.revision == revision_of(shown));
        let current = current.ok_or_else(|| Refusal::conflict(&RESOURCE.group_resource(), name))?;
        if space["metadata"]["managedFields"] == shown["metadata"]["managedFields"] {
            space["metadata"]["managedFields"].take();
        }
        let mut revising = self.begin(caller, &current, &space).await?;
        let removed = Metadata::requested_by(shown).without(&Metadata::requested_by(&space));
        revising.warnings.extend(removed.kept_in(&revising.metadata));
        self.judge(&revising, (&space, &revising.metadata)).await?;

        let mut namespace = shape::namespace(&space, &revising.metadata);
        let mut stored = current.to_json();
        (namespace["spec"], namespace["status"]) = (stored["spec"].take(), stored["status"].take());
        let call = self.platform.cluster.replace(&path::of::<Namespace>(name), &namespace);
        self.commit(revising, call, options).await
    }

    /// kube-apiserver does the merge: first as a dry run, whose outcome is judged, then on that same version.
    pub(super) async fn apply_to_space(
        &self,
        caller: &Caller,
        current: &NamespaceRecord,
        mut space: Value,
        options: &WriteOptions,
    ) -> Result<Written, Refusal> {
        let revising = self.begin(caller, current, &space).await?;
        let version = &mut space["metadata"]["resourceVersion"];
        if !version.is_null() && *version != *current.revision.to_string() {
            return Err(Refusal::conflict(&RESOURCE.group_resource(), &current.name));
        }
        *version = current.revision.to_string().into();
        space["metadata"]["uid"] = current.uid.as_str().into();

        let configuration = shape::namespace(&space, &revising.metadata);
        let apply = || self.platform.cluster.apply(&path::of::<Namespace>(&current.name), &configuration);
        let outcome = self.write(apply().on_behalf(options).dry_run(true)).await?;
        self.judge(&revising, (&outcome.to_json(), &Metadata::from(&outcome))).await?;
        self.commit(revising, apply(), options).await
    }

    async fn begin<'a>(
        &self,
        caller: &'a Caller,
        current: &'a NamespaceRecord,
        space: &Value,
    ) -> Result<Revising<'a>, Refusal> {
        let name = &current.name;
        // Leaving the field out keeps the owner, as it chose one on creation.
        let account = space["spec"]["account"]
            .as_str()
            .or(current.account.as_deref())
            .filter(|account| !account.is_empty());
        let moves = account != current.account.as_deref();
        if moves && !self.may_edit_all(caller).await? {
            return Err(forbidden(name, "only an administrator can change spec.account: leave it as it is"));
        }
        if moves && self.platform.installation.reserves(name) {
            return Err(forbidden(
                name,
                "default, kube-* and Stallage's own namespace cannot belong to an Account",
            ));
        }
        let owner = match account {
            Some(account) => match self.read_account(name, account).await? {
                None if moves => return Err(no_account(account)),
                owner => owner,
            },
            None => None,
        };
        let is_member = owner.as_ref().is_some_and(|owner| owner.has_member(caller));
        if !is_member && !self.may_edit(caller, |verb| Permission::on_namespace(verb, name)).await? {
            let why = format!(
                "User {:?} cannot update resource \"spaces\" here: only members of its Account can",
                caller.name
            );
            return Err(forbidden(name, why));
        }

        let requested = Metadata::requested_by(space);
        let mut metadata = requested.clone().with_internal_keys_of(&current.into());
        if moves || owner.is_some() {
            metadata = metadata.owned_by(owner.as_ref());
        }
        if moves && owner.is_some() {
            metadata.annotations.insert(keys::RESERVATION.into(), random_suffix(16));
            metadata.await_furnishing(owner.as_ref());
            metadata = metadata.marked(&self.platform, name, owner.as_ref());
        }
        let warnings = if moves { Vec::new() } else { requested.overridden_in(&metadata) };
        Ok(Revising { caller, current, owner, moves, metadata, warnings })
    }

    async fn judge(&self, revising: &Revising<'_>, new: Version<'_>) -> Result<(), Refusal> {
        let Revising { caller, current, owner, .. } = revising;
        let objection = match owner {
            Some(owner) => tenant_objection(
                owner,
                (&current.to_json(), &Metadata::from(*current).owned_by(Some(owner))),
                new,
            ),
            None => Some(
                "it belongs to no Account that exists, so only an administrator can change it here".into(),
            ),
        };
        match objection {
            Some(why) if !self.may_edit_all(caller).await? => Err(forbidden(&current.name, why)),
            _ => Ok(()),
        }
    }

    async fn commit(
        &self,
        revising: Revising<'_>,
        call: Call<'_>,
        options: &WriteOptions,
    ) -> Result<Written, Refusal> {
        let Revising { caller, current, owner, moves, metadata, warnings } = revising;
        let write = self.write(call.on_behalf(options));
        let mut namespace = match (&owner, metadata.annotations.get(keys::RESERVATION)) {
            (Some(account), Some(mark)) if moves => {
                let (replaces, dry_run) = (Some(current.revision), options.dry_run);
                Arrival { account, name: &current.name, mark, replaces, dry_run }
                    .within_limit(&self.platform, write)
                    .await?
            }
            _ => write.await?,
        };
        if moves && !options.dry_run && !namespace.terminating {
            namespace = self.furnish(namespace, owner.as_ref()).await.map_err(|cause| {
                Refusal::internal(format!(
                    "Space {} has moved, but access to it waits: {cause}",
                    current.name
                ))
            })?;
            self.open(caller, &namespace, owner.as_ref()).await?;
        } else if !options.dry_run {
            self.platform.replicas.propagate(&[(topic::NAMESPACES, namespace.revision)]).await;
        }
        Ok(Written { object: namespace.render(), created: false, warnings })
    }

    async fn may_edit_all(&self, caller: &Caller) -> Result<bool, Refusal> {
        self.may_edit(caller, Permission::on_all_namespaces).await
    }

    async fn may_edit<'a>(
        &self,
        caller: &Caller,
        permission: impl Fn(&'a str) -> Permission<'a>,
    ) -> Result<bool, Refusal> {
        Ok(self.allows(caller, permission("update")).await?
            || self.allows(caller, permission("patch")).await?)
    }
}
