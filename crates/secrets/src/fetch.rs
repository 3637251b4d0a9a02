//! Reading all that one ExternalSecret names. Every key passes the fence before any store is called.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use stallage_api::secrets::{CaKind, DeletionPolicy, Find, RemoteRef, SourceRef, TemplateAs};

use crate::Shared;
use crate::content::{Fetched, Source};
use crate::failure::{Failure, Kind};
use crate::fence::Fence;
use crate::lanes::Lane;
use crate::prefixes::Keys;
use crate::provider::{Calls, Credentials, Search};
use crate::records::{ExternalRecord, StoreRecord, store_title};
use crate::values::{self, Payload, Values};

const MAX_FOUND: usize = 1000;
/// What one sync may hold in memory. Templates can boil it down to a Secret's 1 MiB.
const MAX_BYTES: usize = 8 << 20;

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
        let mut readers = HashMap::new();
        for key in external.stores() {
            let reader = open(shared, &key, fence, lane)?;
            readers.insert(key, Arc::new(reader));
        }
        let fetch = Self { shared, external, readers, read: HashMap::new(), bytes: 0 };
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
        Ok(fetched)
    }

    async fn single(&mut self, reader: &Reader, remote: &RemoteRef) -> Result<Option<Vec<u8>>, Failure> {
        let Some(payload) = self.named(reader, remote).await? else { return Ok(None) };
        let value = match payload.pick(&remote.property) {
            Some(value) => value,
            None if reader.store.spec.provider.fake.is_some() && self.skips_absent() => return Ok(None),
            None => return Err(values::no_property(&remote.property)),
        };
        self.count(value.len())?;
        values::decode(value, remote.decoding_strategy, remote.null_byte_policy).map(Some)
    }

    async fn extract(&mut self, reader: &Reader, remote: &RemoteRef) -> Result<Values, Failure> {
        let Some(payload) = self.named(reader, remote).await? else { return Ok(Values::new()) };
        let fields = payload.extract(&remote.property)?;
        self.count(fields.iter().map(|(key, value)| 64 + key.len() + value.len()).sum())?;
        let decode = |(key, value): (String, Vec<u8>)| {
            let value = values::decode(value, remote.decoding_strategy, remote.null_byte_policy);
            value.map_err(|failure| failure.at(format!("field {key:?}"))).map(|value| (key, value))
        };
        fields.into_iter().map(decode).collect()
    }

    async fn find(&mut self, reader: &Reader, find: &Find) -> Result<Values, Failure> {
        let (keys, pattern) = (&reader.keys, values::regexp(&find.name.regexp)?);
        let mut names = BTreeSet::new();
        for root in keys.roots(&find.path)? {
            // A store's own names are not trusted to be plain.
            let is_plain = |key: &str| !key.split('/').any(|part| part == "." || part == "..");
            let accepts = |key: &str| {
                keys.keyspace.comparable(key).starts_with(&root)
                    && is_plain(key)
                    && keys.covers(key)
                    && pattern.is_match(key)
            };
            let session =
                self.shared.sessions.get(&reader.store, self.external.namespace(), &reader.calls).await?;
            names.extend(
                session
                    .list(&reader.calls, &Search { root: &root, tags: &find.tags, accepts: &accepts })
                    .await?,
            );
        }
        if names.len() > MAX_FOUND {
            return Err(Failure::invalid(format!("more than {MAX_FOUND} keys match: narrow the search")));
        }
        let mut found = Values::new();
        for name in names {
            let at = |failure: Failure| failure.at(format!("key {name:?}"));
            // What is listed may be deleted.
            let Some(value) =
                self.get(reader, &name, "").await.map_err(at)?.and_then(|payload| payload.pick(""))
            else {
                continue;
            };
            self.count(value.len())?;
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
        self.count(payload.as_deref().map_or(0, Payload::size))?;
        self.read.insert(identity, payload.clone());
        Ok(payload)
    }

    fn count(&mut self, bytes: usize) -> Result<(), Failure> {
        self.bytes += bytes;
        if self.bytes > MAX_BYTES {
            Err(Failure::invalid("the fetched values are over 8 MiB in all"))
        } else {
            Ok(())
        }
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
                for item in &object.items {
                    let text = own.read(kind, "", &object.name, &item.key).await?;
                    self.count(text.len())?;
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

fn open(shared: &Shared, key: &str, fence: &Fence, lane: &Arc<Lane>) -> Result<Reader, Failure> {
    let (title, is_own) = (store_title(key), key.contains('/'));
    let Some(store) = shared.records.store(key) else {
        // Whether a store exists is no business of an Account that is not granted it.
        if !is_own {
            fence.keys(key, None)?;
        }
        return Err(Failure::invalid(format!("{title} does not exist: create it")));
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
    Ok(Reader { calls: Calls::new(lane.clone(), &store.spec.retry_settings), store, keys })
}
