//! Reading all that one ExternalSecret names. Every key passes the fence before any store is called.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use stallage_api::secrets::{CaKind, DeletionPolicy, Find, Regexps, RemoteRef, SourceRef, TemplateAs};

use crate::Shared;
use crate::content::{Fetched, Source};
use crate::failure::{Failure, Kind};
use crate::fence::Fence;
use crate::lanes::Lane;
use crate::prefixes::Keys;
use crate::provider::{Calls, Credentials, MAX_FOUND, Search, too_many_keys};
use crate::records::{ExternalRecord, StoreRecord, store_title};
use crate::sync_limits::SyncLimits;
use crate::values::{self, FIELD_BYTES, Payload, Values};

/// What one sync may hold in memory. Templates can boil it down to a Secret's 1 MiB.
const MAX_BYTES: usize = 8 << 20;
/// What is larger is read on a thread of its own.
const QUICK_BYTES: usize = 8 << 10;
/// What a ConfigMap or Secret may hold.
const OBJECT_BYTES: usize = 1 << 20;

/// One store, as one namespace may use it.
struct Reader {
    store: Arc<StoreRecord>,
    keys: Keys,
    calls: Calls,
}

pub(crate) struct Fetch<'a> {
    shared: &'a Shared,
    external: &'a ExternalRecord,
    readers: HashMap<String, Arc<Reader>>,
    /// So that properties of one key come from one version of it, in one call.
    read: HashMap<(String, String, String), Option<Arc<Payload>>>,
    bytes: usize,
    limits: Arc<SyncLimits>,
    regexps: Regexps,
}

impl<'a> Fetch<'a> {
    /// Judges the whole ExternalSecret, and calls nothing.
    pub(crate) fn admit(
        shared: &'a Shared,
        external: &'a ExternalRecord,
        fence: &Fence,
        lane: &Arc<Lane>,
    ) -> Result<Self, Failure> {
        fence.check_not_departed()?;
        let (mut readers, limits) = (HashMap::new(), SyncLimits::new(lane.clone()));
        for key in external.stores() {
            let reader = open(shared, &key, fence, &limits)?;
            readers.insert(key, Arc::new(reader));
        }
        let fetch = Self {
            shared,
            external,
            readers,
            read: HashMap::new(),
            bytes: 0,
            limits,
            regexps: Regexps::default(),
        };
        let spec = &external.object.spec;
        let singles = spec.data.iter().map(|entry| (&entry.source_ref, &entry.remote_ref));
        let extracts = spec.data_from.iter().filter_map(|set| Some((&set.source_ref, set.extract.as_ref()?)));
        for (source, remote) in singles.chain(extracts) {
            fetch.reader(source.as_ref()).keys.admit(&remote.key, &remote.version)?;
        }
        for (set, find) in spec.data_from.iter().filter_map(|set| Some((set, set.find.as_ref()?))) {
            fetch.reader(set.source_ref.as_ref()).keys.roots(&find.path)?;
        }
        Ok(fetch)
    }

    fn reader(&self, source: Option<&SourceRef>) -> Arc<Reader> {
        self.readers[&self.external.store_of(source)].clone()
    }

    /// One failure fails all, so that a Secret is never written in part.
    pub(crate) async fn run(mut self) -> Result<Fetched, Failure> {
        let (spec, mut fetched) = (&self.external.object.spec, Fetched::default());
        for set in &spec.data_from {
            let reader = self.reader(set.source_ref.as_ref());
            let title = store_title(&reader.store.key);
            fetched.sets.push(match (&set.extract, &set.find) {
                (Some(remote), _) => self
                    .extract(&reader, remote)
                    .await
                    .map_err(|it| it.at(format!("key {:?} of {title}", remote.key)))?,
                (_, Some(find)) => {
                    self.find(&reader, find).await.map_err(|it| it.at(format!("find in {title}")))?
                }
                _ => Values::new(),
            });
        }
        for entry in &spec.data {
            let (reader, remote) = (self.reader(entry.source_ref.as_ref()), &entry.remote_ref);
            let value = self.single(&reader, remote).await;
            let value = value
                .map_err(|it| it.at(format!("key {:?} of {}", remote.key, store_title(&reader.store.key))))?;
            fetched.singles.extend(value.map(|value| (entry.secret_key.clone(), value)));
        }
        fetched.templates = self.templates().await.map_err(|failure| failure.at("templateFrom"))?;
        fetched.limits = Some(self.limits);
        Ok(fetched)
    }

    async fn single(&mut self, reader: &Reader, remote: &RemoteRef) -> Result<Option<Vec<u8>>, Failure> {
        let Some(payload) = self.named(reader, remote).await? else { return Ok(None) };
        let property = remote.property.clone();
        let value = match self.look_into(payload, move |payload| Ok(payload.pick(&property))).await? {
            Some(value) => value,
            None if reader.store.spec.provider.fake.is_some() && self.skips_absent() => return Ok(None),
            None => return Err(values::no_property(&remote.property)),
        };
        self.count(value.len()).await?;
        values::decode(value, remote.decoding_strategy, remote.null_byte_policy).map(Some)
    }

    async fn extract(&mut self, reader: &Reader, remote: &RemoteRef) -> Result<Values, Failure> {
        let Some(payload) = self.named(reader, remote).await? else { return Ok(Values::new()) };
        let property = remote.property.clone();
        let fields = self.look_into(payload, move |payload| payload.extract(&property)).await?;
        self.count(values::size(&fields)).await?;
        let decode = |(key, value): (String, Vec<u8>)| {
            let value = values::decode(value, remote.decoding_strategy, remote.null_byte_policy);
            value.map_err(|failure| failure.at(format!("field {key:?}"))).map(|value| (key, value))
        };
        fields.into_iter().map(decode).collect()
    }

    /// Runs `read` where it holds up no other task.
    async fn look_into<T: Send + 'static>(
        &self,
        payload: Arc<Payload>,
        read: impl FnOnce(&Payload) -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        if payload.size() > QUICK_BYTES {
            return self.limits.compute(move |_| read(&payload)).await;
        }
        // A store that needs no call would otherwise never let go of the thread.
        tokio::task::yield_now().await;
        read(&payload)
    }

    async fn find(&mut self, reader: &Reader, find: &Find) -> Result<Values, Failure> {
        let (mut regexps, source) = (std::mem::take(&mut self.regexps), find.name.regexp.clone());
        let compile = move |_| Ok((Arc::new(values::compile(&mut regexps, &source)?), regexps));
        let (pattern, regexps) = self.limits.compute(compile).await?;
        self.regexps = regexps;
        let (keys, mut names) = (&reader.keys, BTreeSet::new());
        for root in keys.roots(&find.path)? {
            // A store's own names are not trusted to be plain.
            let is_plain = |key: &str| !key.split('/').any(|part| part == "." || part == "..");
            let allows = |key: &str| {
                keys.keyspace.comparable(key).starts_with(&root) && is_plain(key) && keys.covers(key)
            };
            let session =
                self.shared.sessions.get(&reader.store, self.external.namespace(), &reader.calls).await?;
            let search = Search {
                root: &root,
                tags: &find.tags,
                allows: &allows,
                pattern: pattern.clone(),
                limits: &self.limits,
                name_bytes: AtomicUsize::new(0),
            };
            names.extend(session.list(&reader.calls, &search).await?);
            if names.len() > MAX_FOUND {
                return Err(too_many_keys());
            }
        }
        let mut found = Values::new();
        for name in names {
            let at = |failure: Failure| failure.at(format!("key {name:?}"));
            // What is listed may be deleted.
            let Some(payload) = self.get(reader, &name, "").await.map_err(at)? else { continue };
            let value = self.look_into(payload, |payload| Ok(payload.pick(""))).await?.unwrap_or_default();
            self.count(name.len() + value.len()).await?;
            let value = values::decode(value, find.decoding_strategy, find.null_byte_policy).map_err(at)?;
            found.insert(name, value);
        }
        Ok(found)
    }

    /// `None` if the key is gone, and the deletion policy lets it go.
    async fn named(&mut self, reader: &Reader, remote: &RemoteRef) -> Result<Option<Arc<Payload>>, Failure> {
        let key = reader.keys.admit(&remote.key, &remote.version)?;
        match self.get(reader, &key, &remote.version).await? {
            None if !self.skips_absent() => Err(Failure::not_found()),
            found => Ok(found),
        }
    }

    fn skips_absent(&self) -> bool {
        self.external.object.spec.target.deletion_policy != DeletionPolicy::Retain
    }

    async fn get(
        &mut self,
        reader: &Reader,
        key: &str,
        version: &str,
    ) -> Result<Option<Arc<Payload>>, Failure> {
        let identity = (reader.store.key.clone(), key.to_owned(), version.to_owned());
        if let Some(known) = self.read.get(&identity) {
            return Ok(known.clone());
        }
        let session =
            self.shared.sessions.get(&reader.store, self.external.namespace(), &reader.calls).await?;
        let payload = match session.get(&reader.calls, key, version).await {
            Err(failure) if failure.kind == Kind::NotFound => None,
            outcome => Some(Arc::new(outcome?)),
        };
        self.count(key.len() + payload.as_deref().map_or(0, Payload::size)).await?;
        self.read.insert(identity, payload.clone());
        Ok(payload)
    }

    /// Counts one more value of this length.
    async fn count(&mut self, bytes: usize) -> Result<(), Failure> {
        self.bytes += FIELD_BYTES + bytes;
        if self.bytes > MAX_BYTES {
            return Err(Failure::invalid(
                "the fetched values are over 8 MiB in all: fetch fewer, or split the ExternalSecret",
            ));
        }
        self.limits.make_room(self.bytes).await;
        Ok(())
    }

    async fn templates(&mut self) -> Result<Vec<Source>, Failure> {
        let (shared, external, mut sources) = (self.shared, self.external, Vec::new());
        let own = Credentials {
            cluster: &shared.platform.cluster,
            namespace: external.namespace(),
            is_shared: false,
        };
        for from in external.object.spec.target.template.iter().flat_map(|template| &template.template_from) {
            let target = from.target;
            let objects = from.config_map.iter().map(|it| (CaKind::ConfigMap, it));
            for (kind, object) in
                objects.chain(from.secret.iter().map(|it| (CaKind::Secret, it))).collect::<Vec<_>>()
            {
                self.limits.make_room(OBJECT_BYTES).await;
                let data = own.data(kind, "", &object.name).await?;
                for item in &object.items {
                    let text = data.text(&item.key)?;
                    self.count(item.key.len() + text.len()).await?;
                    sources.push(Source { target, yields: item.template_as, key: item.key.clone(), text });
                }
            }
            let literal =
                |text| Source { target, yields: TemplateAs::KeysAndValues, key: "literal".into(), text };
            sources.extend(from.literal.clone().map(literal));
        }
        Ok(sources)
    }
}

fn open(shared: &Shared, key: &str, fence: &Fence, limits: &Arc<SyncLimits>) -> Result<Reader, Failure> {
    let (title, is_own) = (store_title(key), key.contains('/'));
    let found = if is_own { &shared.records.stores } else { &shared.records.cluster_stores }.read(key);
    let Ok(Some(store)) = found else {
        // Whether a store exists is no business of an Account that is not granted it.
        if !is_own {
            fence.keys(key, None)?;
        }
        return Err(match found {
            Err(unread) => Failure::unavailable(unread.to_string()),
            Ok(_) => Failure::invalid(format!("{title} does not exist: create it")),
        });
    };
    let keys =
        if is_own { Keys::all(store.scope.keyspace.clone()) } else { fence.keys(key, Some(&store.scope))? };
    if let Some(fault) = &store.fault {
        return Err(fault.clone().at(title));
    }
    if is_own {
        fence.check_server(&store.spec.provider).map_err(|failure| failure.at(&title))?;
    } else if !fence.meets_conditions(&store.scope) {
        return Err(Failure::invalid(format!(
            "the conditions of {title} leave out this namespace: ask an administrator to add it to the store's spec.conditions"
        )));
    }
    Ok(Reader { calls: Calls::within(limits.clone(), &store.spec.retry_settings), store, keys })
}
