//! Collects and prints the findings of one check. Objects that have the same problem share one finding.

use serde::Serialize;

use crate::{error::Error, output::line};

const NAMED_OBJECTS: usize = 20;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub enum Level {
    Error,
    Warning,
    /// A fact to know, which is no fault.
    Note,
}

#[derive(Serialize)]
struct Finding {
    level: Level,
    objects: Vec<String>,
    problem: String,
    remedy: String,
}

#[derive(Default, Serialize)]
pub struct Findings(Vec<Finding>);

impl Findings {
    pub fn error(&mut self, object: impl ToString, problem: impl ToString, remedy: impl ToString) {
        self.add(
            Level::Error,
            object.to_string(),
            problem.to_string(),
            remedy.to_string(),
        );
    }

    pub fn warning(
        &mut self,
        object: impl ToString,
        problem: impl ToString,
        remedy: impl ToString,
    ) {
        self.add(
            Level::Warning,
            object.to_string(),
            problem.to_string(),
            remedy.to_string(),
        );
    }

    pub fn note(&mut self, object: impl ToString, fact: impl ToString) {
        self.add(
            Level::Note,
            object.to_string(),
            fact.to_string(),
            String::new(),
        );
    }

    fn add(&mut self, level: Level, object: String, problem: String, remedy: String) {
        match (self.0.iter_mut())
            .find(|own| (own.level, &own.problem, &own.remedy) == (level, &problem, &remedy))
        {
            Some(same) => same.objects.push(object),
            None => self.0.push(Finding {
                level,
                objects: vec![object],
                problem,
                remedy,
            }),
        }
    }

    pub fn has_errors(&self) -> bool {
        self.0.iter().any(|own| own.level == Level::Error)
    }

    pub fn print(&self, check: &str, names_all: bool) -> Result<(), Error> {
        if self.0.iter().all(|own| own.level == Level::Note) {
            line(&format!("OK       {check}"))?;
        }
        for Finding {
            level,
            objects,
            problem,
            remedy,
        } in &self.0
        {
            let (named, others) = objects.split_at(objects.len().min(if names_all {
                usize::MAX
            } else {
                NAMED_OBJECTS
            }));
            let more = (!others.is_empty())
                .then(|| format!(" and {} more, which -o wide names", others.len()));
            line(&format!(
                "{:8} {check}: {}{}",
                format!("{level:?}"),
                named.join(", "),
                more.unwrap_or_default()
            ))?;
            line(&format!("         {problem}"))?;
            if !remedy.is_empty() {
                line(&format!("         Remedy: {remedy}"))?;
            }
        }
        Ok(())
    }
}
