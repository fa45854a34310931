-- name: schedule_definitions
SELECT substr(name, 11), value FROM fiamme.meta WHERE name LIKE 'schedules %' ORDER BY name;

-- name: last_ticks
SELECT agent, name, last_tick FROM fiamme.schedules;

-- name: overdue_schedules
SELECT DISTINCT agent, topic FROM fiamme.stalls s
WHERE cause = 'overdue' AND due <= :now
    AND (handling IS NULL OR EXISTS (SELECT 1 FROM fiamme.work w WHERE w.seq = s.handling));
