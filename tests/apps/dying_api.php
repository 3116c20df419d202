<?php
// Writes half of a JSON document with no length, and dies. Or all of it, for /whole.
header('Content-Type: application/json');
echo '{"order": 1, "items": [', str_repeat('"a thing", ', (int) $_SERVER['QUERY_STRING']);
flush();
if (!str_starts_with($_SERVER['REQUEST_URI'], '/whole')) {
    throw new Exception('the database has gone away');
}
echo '"the last"]}';
