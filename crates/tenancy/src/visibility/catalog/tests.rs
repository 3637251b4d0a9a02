use super::*;

#[derive(Debug, PartialEq)]
struct Item {
    name: String,
    revision: Revision,
    bytes: usize,
}

impl Listed for Item {
    fn revision(&self) -> Revision {
        self.revision
    }

    fn is_selected_by(&self, _: &Selection) -> bool {
        true
    }

    fn bytes(&self) -> usize {
        self.bytes
    }

    fn render(&self) -> Value {
        self.name.as_str().into()
    }
}

fn users(names: &[&str]) -> Principals {
    names.iter().map(|name| Principal::User((*name).into())).collect()
}

fn reader(name: &str) -> Reader {
    Reader {
        principals: users(&[name]).into_iter().collect(),
        privileged: false,
        selection: Selection::default(),
    }
}

fn item(name: &str, revision: Revision) -> Arc<Item> {
    Arc::new(Item { name: name.into(), revision, bytes: 0 })
}

fn put(catalog: &mut Catalog<Item>, item: &Arc<Item>, viewers: &[&str], revision: Revision) {
    catalog.file(vec![(item.name.clone(), Some((item.clone(), users(viewers))))], revision);
}

#[test]
fn a_change_of_access_is_an_event_only_for_those_it_concerns() {
    let (mut catalog, a) = (Catalog::new(), item("a", 1));
    put(&mut catalog, &a, &["owner"], 1);
    let start = catalog.end();
    put(&mut catalog, &a, &["owner", "guest"], 2);
    put(&mut catalog, &a, &["owner"], 3);
    let seen_by = |name| catalog.read(&reader(name), &mut start.clone()).unwrap();
    assert_eq!(seen_by("guest"), [Sighting::Added(a.clone()), Sighting::Lost(a)]);
    assert_eq!((seen_by("owner"), seen_by("stranger")), (vec![], vec![]));
}

#[test]
fn whoever_loses_an_object_is_not_shown_its_new_state() {
    let mut catalog = Catalog::new();
    put(&mut catalog, &item("a", 1), &["old"], 1);
    let mut cursor = catalog.end();
    put(&mut catalog, &item("a", 2), &["new"], 2);
    assert_eq!(catalog.read(&reader("old"), &mut cursor).unwrap(), [Sighting::Lost(item("a", 1))]);
}

#[test]
fn a_watch_that_falls_behind_the_journal_is_told_so() {
    let mut catalog = Catalog::new();
    let mut cursor = catalog.end();
    for revision in 1..10 {
        put(&mut catalog, &Arc::new(Item { name: "a".into(), revision, bytes: 1 << 20 }), &["u"], revision);
    }
    assert_eq!((catalog.read(&reader("u"), &mut cursor), catalog.seek(1)), (None, None));
    assert_eq!(catalog.seek(catalog.position), Some(catalog.end()));
}

#[test]
fn old_changes_are_forgotten_but_for_the_last_hundred() {
    let mut catalog = Catalog::new();
    (1..=300).for_each(|revision| put(&mut catalog, &item("a", revision), &["u"], revision));
    let changes_after = |catalog: &Catalog<Item>, revision| {
        catalog.seek(revision).map(|mut cursor| catalog.read(&reader("u"), &mut cursor).unwrap().len())
    };
    catalog.forget_before(50);
    assert_eq!((changes_after(&catalog, 40), changes_after(&catalog, 50)), (None, Some(250)));
    catalog.forget_before(300);
    assert_eq!((changes_after(&catalog, 199), changes_after(&catalog, 200)), (None, Some(100)));
}

/// Whatever the order of arrival, a list followed by a watch from its version ends at the truth.
#[test]
fn list_then_watch_converges() {
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut revisions: Vec<Revision> = (1..=40).collect();
        revisions.chunks_mut(4).for_each(|neighbours| random.shuffle(neighbours));
        let (mut catalog, reader, listed_at) = (Catalog::<Item>::new(), reader("u"), random.usize(..40));
        let mut listed = (Vec::new(), 0);
        for (step, revision) in revisions.into_iter().enumerate() {
            if step == listed_at {
                listed = (catalog.list(&reader, None), catalog.position);
            }
            let name = ["a", "b", "c"][random.usize(..3)];
            let viewers: &[&str] = if random.bool() { &["u"] } else { &["other"] };
            match (random.u8(..6), catalog.listings.get(name).map(|listing| listing.object.clone())) {
                (0, _) => catalog.appoint(&users(viewers), revision),
                (1, _) => catalog.file(vec![(name.into(), None)], revision),
                (2 | 3, Some(unchanged)) => put(&mut catalog, &unchanged, viewers, revision),
                _ => put(&mut catalog, &item(name, revision), viewers, revision),
            }
        }

        let mut known: BTreeMap<_, _> = listed.0.into_iter().map(|item| (item.name.clone(), item)).collect();
        for sighting in catalog.read(&reader, &mut catalog.seek(listed.1).unwrap()).unwrap() {
            match sighting {
                Sighting::Added(item) | Sighting::Modified(item) => known.insert(item.name.clone(), item),
                Sighting::Lost(item) | Sighting::Deleted(item, _) => known.remove(&item.name),
            };
        }
        assert_eq!(known.into_values().collect::<Vec<_>>(), catalog.list(&reader, None), "seed {seed}");
    }
}
