//! This file decides which revision each selected node gets. Its functions are pure.

pub struct Goal<'a> {
    pub newest: &'a str,
    pub stable: Option<&'a str>,
    /// How many nodes may be changing revision at once.
    pub budget: usize,
    pub paused: bool,
}

#[derive(Clone, Debug)]
pub struct Member<'a> {
    pub granted: Option<&'a str>,
    pub is_reachable: bool,
    /// An administrator has tainted the node as out of service, or no agent has ever run on it.
    pub is_out_of_service: bool,
    /// The canary selector matches the node, or there is no canary.
    pub is_eligible: bool,
    /// The node is reachable, and has been ready on its granted revision for `minReadySeconds`.
    pub is_available: bool,
}

impl Member<'_> {
    /// Whether the node counts against the budget. An unreachable node counts too, because the
    /// revision may be what made it unreachable.
    pub fn holds_slot(&self, stable: Option<&str>) -> bool {
        let counts = self.is_reachable || (stable.is_some() && !self.is_out_of_service);
        counts && !self.is_available && self.granted.is_some_and(|own| Some(own) != stable)
    }
}

/// Returns one revision for each member, in the order of `members`.
pub fn grants<'a>(goal: &Goal<'a>, members: &[Member<'a>]) -> Vec<&'a str> {
    let Goal { newest, stable, .. } = *goal;
    // This is a rollback, or a node is catching up after an absence. The stable revision is known
    // to work, so every node gets it at once.
    if stable == Some(newest) {
        return vec![newest; members.len()];
    }
    let holds_slot = |member: &Member| member.holds_slot(stable);
    let mut room = goal
        .budget
        .saturating_sub(members.iter().filter(|member| holds_slot(member)).count());
    let mut waiting = vec![];
    let mut grants: Vec<&str> = Vec::with_capacity(members.len());
    for (index, member) in members.iter().enumerate() {
        grants.push(match member.granted {
            None => stable.unwrap_or(newest),
            Some(own) if !member.is_eligible => {
                stable.unwrap_or(if member.is_available || !member.is_reachable {
                    own
                } else {
                    newest
                })
            }
            Some(own) if own == newest || goal.paused || !member.is_reachable => own,
            // The node is failing on a superseded revision, or is still trying it. The node keeps
            // its slot in the budget.
            Some(_) if holds_slot(member) => newest,
            Some(own) => {
                waiting.push(index);
                own
            }
        });
    }
    // Available nodes go first. A node that already fails would probably fail again, and halt the
    // rollout before the others got the revision.
    waiting.sort_by_key(|index| !members[*index].is_available);
    for index in waiting {
        if let Some(left) = room.checked_sub(1) {
            (grants[index], room) = (newest, left);
        }
    }
    grants
}

/// Whether the newest revision can become the stable one. After that, a node that comes back gets
/// it at once.
///
/// For a driver's first revision, one ready node is enough. Otherwise, a single broken node would
/// leave the others with no stable revision to stay on or roll back to. For a later revision, every
/// reachable node must be ready on it. Nodes that were unreachable during the whole rollout may
/// lack it, if they are a minority or fit in the budget, and if no canary or pause holds them back.
pub fn is_complete(goal: &Goal, members: &[Member]) -> bool {
    let is_proven = |member: &Member| member.granted == Some(goal.newest) && member.is_available;
    let missing = || {
        members.iter().filter(|member| {
            !is_proven(member) && (member.is_reachable || !member.is_out_of_service)
        })
    };
    let may_be_missing = |member: &Member| {
        !member.is_reachable
            && !member.holds_slot(goal.stable)
            && member.is_eligible
            && !goal.paused
    };
    let proven = members.iter().filter(|member| is_proven(member)).count();
    let are_few = missing().count() <= goal.budget || missing().count() < proven;
    proven > 0 && (goal.stable.is_none() || (missing().all(may_be_missing) && are_few))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn members() -> impl Strategy<Value = Vec<Member<'static>>> {
        let granted = prop::sample::select(vec![
            None,
            Some("stable"),
            Some("stable"),
            Some("superseded"),
            Some("new"),
        ]);
        let mostly = || prop::bool::weighted(0.8);
        let member = (granted, mostly(), mostly(), mostly()).prop_map(
            |(granted, is_reachable, is_eligible, is_available)| Member {
                granted,
                is_reachable,
                is_out_of_service: !is_reachable,
                is_eligible,
                is_available: is_available && is_reachable && granted.is_some(),
            },
        );
        prop::collection::vec(member, 0..30)
    }

    fn changing(members: &[Member]) -> usize {
        members
            .iter()
            .filter(|m| {
                m.is_reachable && !m.is_available && m.granted.is_some_and(|own| own != "stable")
            })
            .count()
    }

    fn step(goal: &Goal<'static>, members: &mut [Member<'static>]) {
        for (revision, member) in grants(goal, members).into_iter().zip(members) {
            member.is_available &= member.granted.replace(revision) == Some(revision);
        }
    }

    fn goal(budget: usize, paused: bool) -> Goal<'static> {
        Goal {
            newest: "new",
            stable: Some("stable"),
            budget,
            paused,
        }
    }

    fn healthy(revision: &'static str) -> Member<'static> {
        Member {
            granted: Some(revision),
            is_reachable: true,
            is_out_of_service: false,
            is_eligible: true,
            is_available: true,
        }
    }

    fn unreachable_member(revision: &'static str) -> Member<'static> {
        Member {
            is_reachable: false,
            is_available: false,
            ..healthy(revision)
        }
    }

    #[test]
    fn a_rollout_that_makes_nodes_unreachable_halts_until_they_are_out_of_service() {
        let mut members = vec![healthy("stable"); 10];
        let updated = |members: &mut [Member<'static>]| {
            for _ in 0..10 {
                step(&goal(2, false), members);
                let hit = members
                    .iter_mut()
                    .filter(|member| member.granted == Some("new") && member.is_reachable);
                hit.for_each(|member| *member = unreachable_member("new"));
            }
            members
                .iter()
                .filter(|member| member.granted == Some("new"))
                .count()
        };
        assert_eq!(updated(&mut members), 2);
        members[0].is_out_of_service = true;
        assert_eq!(updated(&mut members), 3);
    }

    #[test]
    fn nodes_that_are_merely_unreachable_do_not_make_a_revision_stable() {
        let outside_the_canary = Member {
            is_eligible: false,
            ..unreachable_member("stable")
        };
        for (others, paused, expected) in [
            (vec![unreachable_member("stable")], false, true),
            (vec![unreachable_member("stable")], true, false),
            (vec![unreachable_member("stable"); 2], false, false),
            (
                [
                    vec![unreachable_member("stable"); 2],
                    vec![healthy("new"); 2],
                ]
                .concat(),
                false,
                true,
            ),
            (vec![unreachable_member("new")], false, false),
            (vec![outside_the_canary], false, false),
            (
                vec![
                    Member {
                        is_out_of_service: true,
                        ..unreachable_member("new")
                    };
                    2
                ],
                false,
                true,
            ),
        ] {
            let members = [&[healthy("new")], &others[..]].concat();
            assert_eq!(
                is_complete(&goal(1, paused), &members),
                expected,
                "{others:?}"
            );
        }
    }

    proptest! {
        #![proptest_config(crate::support::seeded(1000))]
        #[test]
        fn the_budget_is_never_exceeded(mut members in members(), budget in 1..6_usize, progress in prop::collection::vec(0..30_usize, 0..60)) {
            let mut allowed = changing(&members).max(budget);
            for settled in progress {
                step(&goal(budget, false), &mut members);
                prop_assert!(changing(&members) <= allowed);
                members.iter_mut().skip(settled).take(1).for_each(|member| member.is_available = true);
                allowed = changing(&members).max(budget);
            }
        }

        #[test]
        fn a_rollout_ends_with_each_node_on_its_own_revision(mut members in members(), budget in 1..6_usize) {
            for _ in 0..members.len() + 2 {
                step(&goal(budget, false), &mut members);
                members.iter_mut().filter(|member| member.is_reachable).for_each(|member| member.is_available = true);
            }
            let reachable: Vec<_> = members.iter().filter(|member| member.is_reachable).collect();
            for member in &reachable {
                prop_assert_eq!(member.granted, Some(if member.is_eligible { "new" } else { "stable" }));
            }
            let everywhere = !reachable.is_empty() && reachable.iter().all(|member| member.is_eligible);
            prop_assert_eq!(is_complete(&goal(budget, false), &members), everywhere);
        }

        #[test]
        fn a_bad_revision_reaches_no_more_nodes_than_the_budget(count in 0..30_usize, budget in 1..6_usize) {
            let mut members = vec![healthy("stable"); count];
            (0..5).for_each(|_| step(&goal(budget, false), &mut members));
            prop_assert_eq!(members.iter().filter(|member| member.granted == Some("new")).count(), budget.min(count));
        }

        #[test]
        fn a_pause_blocks_the_new_revision_but_not_a_rollback(members in members()) {
            for (revision, member) in grants(&goal(9, true), &members).into_iter().zip(&members) {
                prop_assert!(revision == "stable" || Some(revision) == member.granted);
            }
            let back = Goal { newest: "stable", ..goal(1, true) };
            prop_assert_eq!(grants(&back, &members), vec!["stable"; members.len()]);
        }
    }
}
