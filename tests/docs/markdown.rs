//! Splits a Markdown page into its code blocks and its prose.

pub struct Block {
    pub language: String,
    /// The block's lines, without the indentation of its fence.
    pub text: String,
}

/// Returns the page's code blocks, and all its other lines.
pub fn split(page: &str) -> (Vec<Block>, Vec<&str>) {
    let (mut blocks, mut prose, mut lines) = (vec![], vec![], page.lines());
    while let Some(line) = lines.next() {
        let Some(language) = line.trim_start().strip_prefix("```") else {
            prose.push(line);
            continue;
        };
        let indentation = line.len() - line.trim_start().len();
        let inside = lines.by_ref().take_while(|line| line.trim() != "```");
        blocks.push(Block {
            language: language.to_owned(),
            text: inside
                .map(|line| format!("{}\n", line.get(indentation..).unwrap_or_default()))
                .collect(),
        });
    }
    (blocks, prose)
}
