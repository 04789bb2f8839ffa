"""The schema, as an append-only list of steps. A database's `user_version` counts the steps it has had.

Never edit or reorder a released step: add another.
"""

from typing import NamedTuple


class Migration(NamedTuple):
    name: str
    sql: str


MIGRATIONS = (
    Migration(
        "ledger",
        # A full index would cost every call another page, so only the rare checkpoints have one.
        """
        CREATE TABLE ledger (
            id INTEGER PRIMARY KEY,
            at INTEGER NOT NULL,
            kind TEXT NOT NULL,
            name TEXT NOT NULL,
            actor TEXT NOT NULL,
            project TEXT,
            trace TEXT NOT NULL,
            parent INTEGER,
            closes INTEGER,
            status TEXT,
            running INTEGER NOT NULL,
            size INTEGER NOT NULL,
            payload_hash BLOB NOT NULL,
            preview_hash BLOB,
            previous BLOB NOT NULL,
            seal BLOB NOT NULL,
            preview TEXT
        ) STRICT;
        CREATE INDEX ledger_checkpoints ON ledger (closes) WHERE kind = 'checkpoint';
        """,
    ),
    Migration(
        "catalogs",
        """
        CREATE TABLE catalogs (
            server TEXT,
            project TEXT,
            fingerprint TEXT NOT NULL,
            body BLOB NOT NULL,
            PRIMARY KEY (server, project, fingerprint)
        );
        """,
    ),
    Migration("projects", "CREATE TABLE projects (name TEXT PRIMARY KEY, checkout TEXT NOT NULL) STRICT;"),
    Migration("trust", "CREATE TABLE trust (project BLOB, config TEXT, UNIQUE (project, config)) STRICT;"),
    Migration(
        "packages and pins",
        """
        CREATE TABLE packages (server TEXT PRIMARY KEY, body BLOB NOT NULL, files BLOB NOT NULL) STRICT;
        CREATE TABLE pins (server TEXT, project BLOB, body BLOB NOT NULL, UNIQUE (server, project)) STRICT;
        """,
    ),
    Migration(
        "runs",
        """
        CREATE TABLE runs (
            key INTEGER PRIMARY KEY,
            id TEXT NOT NULL UNIQUE,
            project BLOB,
            workflow TEXT NOT NULL,
            status TEXT NOT NULL,
            ended REAL,
            view BLOB NOT NULL,
            keeping BLOB NOT NULL
        ) STRICT;
        CREATE INDEX runs_by_status ON runs (status);
        CREATE INDEX runs_by_end ON runs (project, ended);
        CREATE TABLE run_origins (
            run INTEGER PRIMARY KEY REFERENCES runs ON DELETE CASCADE,
            body BLOB NOT NULL
        ) STRICT;
        CREATE TABLE run_nodes (
            run INTEGER REFERENCES runs ON DELETE CASCADE,
            position INTEGER,
            body BLOB NOT NULL,
            PRIMARY KEY (run, position)
        ) STRICT, WITHOUT ROWID;
        CREATE TABLE run_events (
            run INTEGER REFERENCES runs ON DELETE CASCADE,
            seq INTEGER,
            weight INTEGER NOT NULL,
            body BLOB NOT NULL,
            PRIMARY KEY (run, seq)
        ) STRICT, WITHOUT ROWID;
        """,
    ),
    Migration(
        "leases",
        """
        CREATE TABLE leases (
            id TEXT PRIMARY KEY,
            project BLOB NOT NULL,
            purpose TEXT NOT NULL,
            owner TEXT NOT NULL,
            created INTEGER NOT NULL,
            location TEXT NOT NULL,
            own_branch INTEGER NOT NULL,
            released INTEGER NOT NULL
        ) STRICT;
        """,
    ),
    Migration(
        "usage",
        """
        CREATE TABLE usage (
            at REAL NOT NULL,
            turn TEXT NOT NULL,
            trace TEXT NOT NULL,
            project TEXT,
            provider TEXT NOT NULL,
            model TEXT NOT NULL,
            input INTEGER NOT NULL,
            output INTEGER NOT NULL,
            cache_read INTEGER NOT NULL,
            cache_write INTEGER NOT NULL,
            source TEXT,
            workflow TEXT,
            run TEXT,
            node TEXT,
            conversation TEXT,
            rib TEXT
        ) STRICT;
        CREATE INDEX usage_by_time ON usage (at);
        CREATE INDEX usage_by_trace ON usage (trace);
        """,
    ),
    Migration(
        "conversations",
        """
        CREATE TABLE conversations (
            id TEXT PRIMARY KEY,
            project BLOB,
            title TEXT NOT NULL,
            updated REAL NOT NULL
        ) STRICT;
        CREATE TABLE exchanges (
            key INTEGER PRIMARY KEY,
            conversation TEXT NOT NULL REFERENCES conversations ON DELETE CASCADE,
            body BLOB NOT NULL
        ) STRICT;
        CREATE INDEX exchanges_by_conversation ON exchanges (conversation);
        """,
    ),
    Migration(
        "transcripts",
        """
        CREATE TABLE transcripts (
            id TEXT PRIMARY KEY,
            parent TEXT,
            family TEXT NOT NULL,
            at REAL NOT NULL,
            size INTEGER NOT NULL,
            body BLOB NOT NULL
        ) STRICT;
        CREATE INDEX transcripts_by_family ON transcripts (family, at, size);
        """,
    ),
    Migration(
        "search",
        # `search_signs` is sqlite-vec's and has a model's dimensions, so the index makes it on first use.
        """
        CREATE TABLE search_entries (
            key INTEGER PRIMARY KEY AUTOINCREMENT,
            id TEXT NOT NULL UNIQUE,
            part TEXT NOT NULL,
            generation INTEGER NOT NULL DEFAULT 0
        ) STRICT;
        CREATE INDEX search_entries_by_generation ON search_entries (generation);
        CREATE VIRTUAL TABLE search_words USING fts5(terms, text UNINDEXED, tokenize = 'porter ascii');
        INSERT INTO search_words (search_words, rank) VALUES ('secure-delete', 1);
        CREATE TABLE search_vectors (
            key INTEGER PRIMARY KEY REFERENCES search_entries ON DELETE CASCADE,
            vector BLOB NOT NULL
        ) STRICT;
        CREATE TABLE search_models (generation INTEGER PRIMARY KEY, fingerprint TEXT NOT NULL) STRICT;
        CREATE TABLE tool_vectors (key BLOB NOT NULL UNIQUE, vector BLOB NOT NULL) STRICT;
        """,
    ),
    Migration(
        "memories",
        """
        CREATE TABLE memories (
            key INTEGER PRIMARY KEY AUTOINCREMENT,
            id TEXT NOT NULL UNIQUE,
            scope TEXT NOT NULL,
            type TEXT NOT NULL,
            section TEXT NOT NULL,
            standing TEXT NOT NULL,
            actor TEXT NOT NULL,
            trace TEXT NOT NULL,
            created INTEGER NOT NULL,
            updated INTEGER NOT NULL,
            repeats INTEGER NOT NULL,
            confidence REAL,
            expires INTEGER,
            gist BLOB NOT NULL,
            sources TEXT NOT NULL,
            text TEXT NOT NULL,
            UNIQUE (gist, scope, section)
        ) STRICT;
        CREATE INDEX memories_notes ON memories (scope, updated) WHERE section != '';
        CREATE INDEX memories_instructions ON memories (scope) WHERE standing = 'instruction';
        CREATE TABLE memory_touches (
            entry INTEGER NOT NULL REFERENCES memories ON DELETE CASCADE,
            how TEXT NOT NULL,
            call INTEGER,
            actor TEXT NOT NULL,
            trace TEXT NOT NULL,
            at INTEGER NOT NULL
        ) STRICT;
        CREATE INDEX memory_touches_by_entry ON memory_touches (entry);
        """,
    ),
    Migration(
        "denials",
        """
        CREATE TABLE denials (
            server TEXT,
            request BLOB,
            entry BLOB NOT NULL,
            body BLOB NOT NULL,
            UNIQUE (server, request)
        ) STRICT;
        """,
    ),
    Migration(
        "catalogs with masked names",
        "DELETE FROM catalogs WHERE instr(CAST(body AS TEXT), '[REDACTED]');",
    ),
    Migration(
        "tool changes",
        """
        CREATE TABLE tool_definitions (
            server TEXT NOT NULL,
            project TEXT NOT NULL,
            body BLOB NOT NULL,
            UNIQUE (server, project)
        ) STRICT;
        INSERT OR REPLACE INTO tool_definitions SELECT server, project, body FROM catalogs ORDER BY rowid;
        CREATE TABLE tool_changes (server TEXT NOT NULL, body BLOB NOT NULL, UNIQUE (server, body)) STRICT;
        """,
    ),
    Migration(
        "ledger_spared",
        "CREATE TABLE ledger_spared (digest TEXT PRIMARY KEY, ids BLOB NOT NULL) STRICT;",
    ),
    Migration(
        "transcripts and usage by project",
        """
        ALTER TABLE transcripts ADD COLUMN project BLOB;
        DROP INDEX transcripts_by_family;
        CREATE INDEX transcripts_by_family ON transcripts (family, at, size, project);
        CREATE INDEX usage_by_project ON usage (project);
        """,
    ),
    Migration(
        "tool definitions by variant",
        """
        ALTER TABLE tool_definitions RENAME TO unversioned_definitions;
        CREATE TABLE tool_definitions (
            server TEXT NOT NULL,
            project TEXT NOT NULL,
            variant TEXT NOT NULL,
            body BLOB NOT NULL,
            UNIQUE (server, project, variant)
        ) STRICT;
        INSERT INTO tool_definitions
            SELECT server, project, '2025-11-25', body FROM unversioned_definitions ORDER BY rowid;
        DROP TABLE unversioned_definitions;
        """,
    ),
    Migration(
        "run items",
        """
        CREATE TABLE run_items (
            run INTEGER NOT NULL REFERENCES runs ON DELETE CASCADE,
            node TEXT NOT NULL,
            position INTEGER NOT NULL,
            status TEXT NOT NULL,
            body BLOB NOT NULL,
            UNIQUE (run, node, position)
        ) STRICT;
        CREATE INDEX run_items_by_status ON run_items (run, node, status, position);
        """,
    ),
    Migration(
        "schedules",
        """
        CREATE TABLE schedules (id TEXT PRIMARY KEY, schedule BLOB NOT NULL, progress BLOB NOT NULL) STRICT;
        """,
    ),
    Migration(
        "canvas pages",
        """
        CREATE TABLE canvas_pages (
            id INTEGER PRIMARY KEY AUTOINCREMENT,
            project BLOB NOT NULL,
            slug TEXT NOT NULL,
            title TEXT NOT NULL,
            at REAL NOT NULL,
            size INTEGER NOT NULL,
            html BLOB NOT NULL,
            UNIQUE (project, slug)
        ) STRICT;
        """,
    ),
    Migration(
        "server uses",
        """
        CREATE TABLE server_uses (
            server TEXT NOT NULL,
            project BLOB NOT NULL,
            at REAL NOT NULL,
            UNIQUE (project, server)
        ) STRICT;
        """,
    ),
    Migration(
        "superseded memories",
        """
        ALTER TABLE memories ADD COLUMN superseded_by TEXT;
        CREATE INDEX memories_superseded ON memories (superseded_by) WHERE superseded_by IS NOT NULL;
        """,
    ),
    Migration(
        "server health",
        "CREATE TABLE server_health (server TEXT UNIQUE, entry BLOB NOT NULL, body BLOB NOT NULL) STRICT;",
    ),
)
